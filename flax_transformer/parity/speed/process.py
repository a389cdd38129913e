"""An object that lives in a fresh Python process, and a way to call its methods.

In one process, the two frameworks' threads would compete, and their memory could not be told apart.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

import psutil

from flax_transformer.errors import InputError

SAMPLE_SECONDS = 0.1  # between two looks at a process's memory


class Remote:
    """It makes `factory(*arguments)`, named as in "module:Class". Close it to end the process."""

    def __init__(
        self, name: str, factory: str, environment: Mapping[str, str], *arguments: Any
    ) -> None:
        self.name, self.peak_bytes, self._reader = name, 0, ThreadPoolExecutor(1)
        self._child: Any = psutil.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
            start_new_session=True,  # Ctrl-C reaches only this process, which then ends the child
        )
        self.call(factory, *arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        """Any failure ends the process."""
        try:
            pickle.dump((method, arguments), self._child.stdin)
            self._child.stdin.flush()
            answer = self._reader.submit(pickle.load, self._child.stdout)
            while wait([answer], SAMPLE_SECONDS).not_done:
                self.peak_bytes = max(self.peak_bytes, self._child.memory_info().rss)
            if isinstance(result := answer.result(), InputError):
                raise result
        except BaseException as error:
            self.close()
            if isinstance(error, BrokenPipeError | EOFError | psutil.NoSuchProcess):
                remedy = "if it ran out of memory, lower --batch-tokens"
                raise InputError(f"{self.name}'s process stopped; {remedy}") from error
            raise
        return result

    def close(self) -> None:
        with suppress(BrokenPipeError, psutil.NoSuchProcess), self._child:  # this waits for it
            self._child.kill()


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not pass for an answer
    served = None
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        name, arguments = pickle.load(sys.stdin.buffer)
        try:
            if served is None:
                served, result = resolve_name(name)(*arguments), None
            else:
                result = getattr(served, name)(*arguments)
        except InputError as error:
            result = error
        pickle.dump(result, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()

"""An object that lives in a fresh Python process, and a way to call its methods.

In one process, the two frameworks' threads would compete, and their memory could not be told apart.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pkgutil import resolve_name
from typing import Any

import psutil

from flax_transformer.errors import InputError

SAMPLE_SECONDS = 0.1  # between two looks at a process's memory


class Remote:
    def __init__(self, name: str, child: subprocess.Popen, reader: ThreadPoolExecutor) -> None:
        self.name, self._child, self._reader = name, child, reader
        self._process = psutil.Process(child.pid)
        self.peak_bytes = 0

    def call(self, method: str, *arguments: Any) -> Any:
        assert self._child.stdin and self._child.stdout
        try:
            pickle.dump((method, arguments), self._child.stdin)
            self._child.stdin.flush()
            answer = self._reader.submit(pickle.load, self._child.stdout)
            while wait([answer], SAMPLE_SECONDS).not_done:
                self.peak_bytes = max(self.peak_bytes, self._process.memory_info().rss)
            result = answer.result()
        except (BrokenPipeError, EOFError, psutil.NoSuchProcess) as error:
            raise InputError(
                f"{self.name}'s process stopped; if it ran out of memory, lower --batch-tokens"
            ) from error
        if isinstance(result, InputError):
            raise result
        return result


@contextmanager
def started(
    name: str, factory: str, environment: Mapping[str, str], *arguments: Any
) -> Iterator[Remote]:
    """Make `factory(*arguments)` in a new process. The factory is named as in "module:Class"."""
    child = subprocess.Popen(
        [sys.executable, "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
        start_new_session=True,  # Ctrl-C reaches only this process, which then ends the child
    )
    with ThreadPoolExecutor(1) as reader:
        try:
            remote = Remote(name, child, reader)
            remote.call(factory, *arguments)
            yield remote
        finally:
            child.kill()
            with suppress(BrokenPipeError), child:  # this closes its pipes and waits for it
                pass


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

"""What the side-by-side benchmarks share: corpora, peers' processes, turns, and ratios."""

import json
import os
import statistics
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeVar
from unittest.mock import patch

import jax
from flax_transformer.jobs.prepare import Prepared
from jax.experimental.compilation_cache import compilation_cache

from flax_transformer.config import DataConfig, settings_of
from flax_transformer.data.corpus import open_corpus
from flax_transformer.devices.hardware import detect
from flax_transformer.errors import InputError, note
from torch_reference import config as twin_config

ROOT = Path(__file__).resolve().parent.parent
SIZES: dict[str, dict[str, int]] = {
    "tiny": {"embed_dim": 32, "num_layers": 1, "num_heads": 2, "ff_dim": 128, "vocab_size": 500},
    # What `train --minutes 5` picks for a corpus like Tatoeba on two cores.
    "128": {"embed_dim": 128, "num_layers": 2, "num_heads": 4, "ff_dim": 256, "vocab_size": 3800},
    "256": {
        "embed_dim": 256,
        "num_layers": 3,
        "num_heads": 4,
        "ff_dim": 1024,
        "vocab_size": 10_000,
    },
    "tutorial": {
        "embed_dim": 512,
        "num_layers": 6,
        "num_heads": 8,
        "ff_dim": 2048,
        "vocab_size": 10_000,
    },
}
# Peers get what `tune_process` does for us.
KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_MMAP_MAX_": "0"}

Result = TypeVar("Result")


class Splits(NamedTuple):
    name: str
    train: str
    valid: str
    test: str

    @classmethod
    def of(cls, source: str) -> "Splits":
        """A folder with one file each of train.*, valid.* and test.*, or a built-in corpus."""
        if source.startswith("builtin:"):
            open_corpus([source], DataConfig(), held_out=True)  # refuses an unknown name
            return cls(source.replace(":", "-"), source, source, source)
        found = [list(Path(source).glob(f"{split}.*")) for split in cls._fields[1:]]
        if any(len(files) != 1 for files in found):
            raise InputError(f"{source} must hold one file each of train.*, valid.* and test.*")
        return cls(Path(source).resolve().name, *(str(files[0].resolve()) for files in found))

    def test_pairs(self) -> list[tuple[str, str]]:
        return list(open_corpus([self.test], DataConfig(), held_out=True))


class Spread(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))

    def show(self, form: str = "{:.2f}×") -> str:
        return f"{form.format(self.median)} ({form.format(self.low)} to {form.format(self.high)})"


def ratio(above: Sequence[float], below: Sequence[float]) -> Spread:
    """Round by round, so that a slow spell of the machine cancels."""
    return Spread.of([one / other for one, other in zip(above, below, strict=True)])


def take_turns(turns: Mapping[str, Callable[[], Result]], rounds: int) -> dict[str, list[Result]]:
    """One at a time, forwards and then backwards, so that a steady drift favours nobody."""
    results: dict[str, list[Result]] = {name: [] for name in turns}
    for number in range(rounds):
        note(f"  round {number + 1} of {rounds}")
        for name in reversed(list(turns)) if number % 2 else turns:
            results[name].append(turns[name]())
    return results


@contextmanager
def peer(
    python: str, module: str, name: str, tune_memory: bool = True, /, **arguments: Any
) -> Iterator[Callable[..., Any]]:
    """Start a class of `benchmarks.peers`; yield a function that calls its methods by name."""
    alike = {"OMP_NUM_THREADS": str(detect().cores), "PYTHONWARNINGS": "ignore"}
    if jax.default_backend() == "cpu":
        alike["CUDA_VISIBLE_DEVICES"] = ""
    alike |= KEEP_FREED_MEMORY if tune_memory else {}
    with subprocess.Popen(
        [python, "-m", "benchmarks.peers", module, name],
        cwd=ROOT,
        env=os.environ | alike,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:

        def ask(message: Any) -> Any:
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                print(json.dumps(message), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise InputError(f"the peer {name} failed, as shown above; is it in {python}?")
            return json.loads(answer)

        try:
            ask(arguments)
            yield lambda method, *values: ask([method, values])
        finally:
            process.kill()
            with suppress(BrokenPipeError):
                process.communicate()


@contextmanager
def uncached() -> Iterator[None]:
    """Without the compile caches on disk, ours and PyTorch's, so that compile times are real."""
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    try:
        with TemporaryDirectory() as folder, patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=folder):
            yield
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
        compilation_cache.reset_cache()


def for_peers(prepared: Prepared) -> dict[str, Any]:
    """The same token ids, sizes and recipe, as JSON."""
    pairs = prepared.pairs
    return {
        "pairs": [[side.tolist() for side in pairs[i]] for i in range(len(pairs))],
        "model": asdict(prepared.model),
        "recipe": settings_of(twin_config.TrainConfig, asdict(prepared.train)),
    }


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def table_of(rows: Sequence[Mapping[str, Any]]) -> str:
    """Each row names its own columns."""
    header = list(dict.fromkeys(name for row in rows for name in row))
    return table(header, [[row.get(name, "") for name in header] for row in rows])

"""Every process but the first: it gets the run's settings, reads the corpus, and steps along."""

import math
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax

from flax_transformer.data.batches import Position
from flax_transformer.data.tokenizing.tokenizer import Tokenizer, files_of, load_tokenizer
from flax_transformer.devices import hosts
from flax_transformer.devices.cuda import warn_of_unused_gpu
from flax_transformer.devices.memory import (
    explaining_memory,
)
from flax_transformer.errors import InputError, note
from flax_transformer.fast.training.stepper import LESS_MEMORY
from flax_transformer.jobs.prepare import prepare
from flax_transformer.jobs.request import Request
from flax_transformer.jobs.setup import make_stepper


def brief(run: Path, request: Request, tokenizer: Tokenizer, position: Position | None) -> None:
    """On process 0: send what `work` needs, so that hosts need share no disk."""
    if jax.process_count() > 1:
        hosts.exchange([str(run), request.record(), files_of(tokenizer), position])


@explaining_memory(LESS_MEMORY)
def work(data: list[Any], valid: list[Any], stop: list[int]) -> Path:
    """Without `data` and `valid` of its own, a process looks where process 0 found them."""
    warn_of_unused_gpu()
    run, record, files, position = hosts.exchange()[0]
    if position is None:  # the run had finished already
        return Path(run)
    with TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, Path(name).name).write_bytes(bytes.fromhex(content))
        tokenizer = load_tokenizer(Path(folder))
    record |= {"data": data or record["data"], "valid": valid or record["valid"]}
    try:
        prepared = prepare(Request(**record), math.inf, tokenizer)
    except InputError as error:
        raise InputError(f"every process needs the same pairs as process 0, but {error}") from error

    note(f"process {jax.process_index()} follows process 0, which reports and saves")
    stepper = make_stepper(prepared, None, stop)
    with closing(
        stepper.feed(prepared.pairs, prepared.batches, Position(*position), prepared.concatenation)
    ) as feed:
        stepper.obey(feed)
    return Path(run)

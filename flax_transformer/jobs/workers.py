"""Every process but the first: it gets a copy of the run's job, and steps along."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import jax

from flax_transformer import runs
from flax_transformer.config import Choices, Request
from flax_transformer.data.batches import Position
from flax_transformer.devices import hosts
from flax_transformer.devices.cuda import warn_of_unused_gpu
from flax_transformer.devices.hardware import detect
from flax_transformer.devices.memory import explaining_memory
from flax_transformer.errors import InputError, note
from flax_transformer.fast.training.stepper import LESS_MEMORY, Stepper
from flax_transformer.jobs.job import Job
from flax_transformer.jobs.resolve import resumed_job
from flax_transformer.jobs.resume import resumed_record
from flax_transformer.training.signals import deferred_stop


def brief(run: Path, position: Position | None) -> None:
    """On process 0: send what `work` needs, so that hosts need share no disk."""
    if jax.process_count() > 1:
        paths = runs.describing_files(run)
        hosts.exchange([str(run), {path.name: path.read_bytes().hex() for path in paths}, position])


@explaining_memory(LESS_MEMORY)
def work(own: Request) -> Path:
    """Follow process 0, and return its run's folder."""
    with deferred_stop() as stop:
        warn_of_unused_gpu()
        run, files, position = hosts.exchange()[0]
        if position is None:  # the run had finished already
            return Path(run)
        job = _job_from(files, own)
        note(f"process {jax.process_index()} follows process 0, which reports and saves")
        stepper = Stepper(job.model, job.train, detect(), None, stop=stop)
        feed = stepper.feed(job.pairs, job.batches, Position(*position), job.concatenation)
        with closing(feed):
            stepper.obey(feed)
        return Path(run)


def _job_from(files: dict[str, str], own: Request) -> Job:
    """Without corpora of its own, a process looks where process 0 found them."""
    with TemporaryDirectory() as folder:
        copy = Path(folder)
        (copy / "model").mkdir()
        for name, content in files.items():
            path = copy / name if name == runs.RECORD else copy / "model" / Path(name).name
            path.write_bytes(bytes.fromhex(content))
        record = resumed_record(copy, replace(own, chosen=Choices(), init_from=None))
        assert record.resolved
        try:
            return resumed_job(copy, record.request, record.resolved)
        except InputError as error:
            raise InputError(
                f"every process needs the same pairs as process 0, but {error}"
            ) from error

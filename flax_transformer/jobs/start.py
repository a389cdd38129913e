"""From a request to a finished run: claim the folder, resolve the job, and run it."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from flax_transformer import runs
from flax_transformer.config import Request
from flax_transformer.devices.launch import Launch
from flax_transformer.errors import InputError, note
from flax_transformer.jobs.resume import resumed_record

DEFAULT_CORPUS = "builtin:en-zh"


class Outcome(NamedTuple):
    run: Path
    has_learnt: bool = True  # or else the run ended with its starting weights


def train(
    request: Request, out: str | Path | None, resume: bool, launch: Launch | None, started: float
) -> Outcome:
    """`started` is when the command began, by `time.monotonic`."""
    if launch is None:
        return _lead(request, out, resume, started)

    from flax_transformer.devices.hosts import joined
    from flax_transformer.jobs.workers import work

    with joined(launch):
        if launch.process_id == 0:
            return _lead(request, out, resume, started)
        return Outcome(work(request))


def _lead(request: Request, out: str | Path | None, resume: bool, started: float) -> Outcome:
    with runs.claimed(out, resume) as run:
        record = resumed_record(run, request) if resume else _begin(run, request)
        try:
            # JAX takes seconds to load, so that waits until --resume has a record to go on from.
            from flax_transformer.jobs.resolve import resolve
            from flax_transformer.jobs.run import run_job

            return Outcome(run, run_job(run, resolve(run, record), started))
        except (KeyboardInterrupt, SystemExit):
            folder = shlex.quote(str(run))
            note(f"interrupted; continue with: flax-transformer train --out {folder} --resume")
            raise


def _begin(run: Path, request: Request) -> runs.Record:
    if not request.data and (request.init_from or request.train_only):
        option = "--init-from" if request.init_from else "--train-only"
        raise InputError(f"{option} needs the pairs to train on; name them with --data")
    record = runs.Record(replace(request, data=request.data or [DEFAULT_CORPUS]))
    runs.write_record(run, record)
    return record

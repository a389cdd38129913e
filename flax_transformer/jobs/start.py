"""From the options of `train` to a finished run: claim the folder, resolve the job, and run it."""

import os
import shlex
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from flax_transformer import runs
from flax_transformer.config import BUDGETS, READING, Request, Settings, flag
from flax_transformer.devices.launch import find_launch
from flax_transformer.errors import InputError, note
from flax_transformer.runs.record import GIVEN_IN_PYTHON

DEFAULT_CORPUS = "builtin:en-zh"
# These change the result by rounding at most. The pairs' fingerprint checks how they are read.
FREE = ("checkpoint_every", "tensorboard", "shard_weights", "remat", "fused_attention", *READING)


def train(
    started: float,
    out: str | Path | None = None,
    resume: bool = False,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    **options: Any,
) -> tuple[Path, bool]:
    """The run's folder, and whether it learnt anything. The command `started` at that time."""
    request = Request.of(**options)
    with ExitStack() as stack:
        if launch := find_launch(coordinator, num_processes, process_id, os.environ):
            from flax_transformer.devices.hosts import joined

            stack.enter_context(joined(launch))
            if launch.process_id > 0:
                from flax_transformer.jobs.run import follow

                return follow(request), True

        run = stack.enter_context(runs.claimed(out, resume))
        record = resumed_record(run, request) if resume else _first_record(run, request)
        try:
            # JAX takes seconds to load, so that waits until --resume has a record to go on from.
            from flax_transformer.jobs.resolve import resolve
            from flax_transformer.jobs.run import run_job

            return run, run_job(run, resolve(run, record), started)
        except (KeyboardInterrupt, SystemExit):
            folder = shlex.quote(str(run))
            note(f"interrupted; continue with: flax-transformer train --out {folder} --resume")
            raise


def _first_record(run: Path, request: Request) -> runs.Record:
    for name in ("init_from", "train_only", "valid"):
        if getattr(request, name) and not request.data:
            raise InputError(f"{flag(name)} needs the pairs to train on; name them with --data")
    record = runs.Record(replace(request, data=request.data or [DEFAULT_CORPUS]))
    runs.write_record(run, record)
    return record


def resumed_record(run: Path, asked: Request) -> runs.Record:
    """The run's own record, with the few changes that a resume may ask for."""
    record = runs.read_record(run)
    first, settings = record.request, record.settings
    before = (settings.table() if settings else {}) | first.choices()
    changes = {name: value for name, value in asked.choices().items() if name in FREE}
    old_budget = (settings or first.settings).train.budget
    changes |= _larger_budget(old_budget, asked.settings.train.budget)

    refused = [
        f"{flag(name)} {value} (was {before.get(name, 'not set')})"
        for name, value in asked.choices().items()
        if value != (before | changes).get(name) and (name, value) != ("precision", "auto")
    ]
    base = asked.init_from
    if base and first.init_from not in (str(base), str(Path(base).absolute())):
        refused.append(f"--init-from {base} (was {first.init_from or 'not set'})")
    if refused:
        raise InputError(
            f"a resumed run keeps its settings, but these changed: {', '.join(refused)}. Leave "
            f"them out, or start a new run with --init-from {run}"
        )

    request = first.choosing(first.choices() | changes).moved_to(asked)
    sources = request.data + request.valid + request.train_only
    if any(isinstance(each, str) and each == GIVEN_IN_PYTHON for each in sources):
        raise InputError(f"{run} was trained on pairs given in Python; give the same ones again")
    settings = settings and Settings.from_table(settings.table() | changes)
    return replace(record, request=request, settings=settings)


def _larger_budget(old: dict[str, float], new: dict[str, float]) -> dict[str, Any]:
    """A limit that the run has is raised, and its other one stays. A new kind replaces them."""
    for name in new:
        if new[name] < old.get(name, 0):
            raise InputError(
                f"{flag(name)} {new[name]} is less than this run's {old[name]}, and --resume can "
                "only raise a budget; leave it out, or start a new run with --init-from"
            )
    return new if new.keys() <= old.keys() else dict.fromkeys(BUDGETS) | new

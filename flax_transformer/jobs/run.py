"""Running a job in its folder: restore or start the state, loop, score, and report.

With several processes, the first does all this. The others `follow` it, and only take steps.
"""

import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import jax

from flax_transformer import runs
from flax_transformer.config import Request
from flax_transformer.data.batches import Position
from flax_transformer.devices import hosts
from flax_transformer.devices.cuda import warn_of_unused_gpu
from flax_transformer.devices.hardware import Hardware, detect
from flax_transformer.devices.memory import explaining_memory
from flax_transformer.errors import InputError, note, warn
from flax_transformer.fast.training.memory import LESS_MEMORY, check_state_fits
from flax_transformer.fast.training.stepper import Stepper
from flax_transformer.jobs import reporting
from flax_transformer.jobs.job import Job
from flax_transformer.jobs.resolve import resumed_job
from flax_transformer.jobs.scoring import Validator, score_run
from flax_transformer.runs import migrate
from flax_transformer.training.budget import Budget, LoopState, extend
from flax_transformer.training.checkpoints import has_checkpoint, restore_checkpoint
from flax_transformer.training.loop import Loop
from flax_transformer.training.signals import deferred_stop
from flax_transformer.training.state import TrainState, blank_state, init_state, weights_of


@explaining_memory(LESS_MEMORY)
def run_job(run: Path, job: Job, started: float) -> bool:
    """Train to the end of the budget, and return whether the run has learnt anything."""
    hardware = detect()
    warn_of_unused_gpu()
    reporting.announce(run, job, hardware)
    with deferred_stop() as stop:
        arrays, state = _restore(run, job) or _start(run, job, hardware)
        _take_up_budget(job, state)
        runs.write_record(run, job.record(run))
        seconds_before, was_finished = state.seconds, state.finished
        budget = Budget(
            job.train, len(job.pairs), lambda: seconds_before + time.monotonic() - started
        )

        position = Position(state.epoch, state.batch)
        _send_job_to_followers(run, None if was_finished else position)
        if not was_finished:
            stepper = Stepper(job.model, job.train, hardware, arrays, job.frozen, stop)
            del arrays
            validator = Validator(job, stepper.model)
            loop = Loop(run, stepper, validator if validator.sets else None, state, budget)
            with closing(stepper.feed(job.pairs, job.batches, position, job.concatenation)) as feed:
                loop.train(feed)
            stepper.finish()
            del stepper, loop  # scoring loads the kept weights, and may need the room

        if not state.finished:
            note(f"saved after step {state.step:,}")
        elif state.keeps_start:
            reporting.explain_no_gain(job, state)
        else:
            if not (was_finished and (run / runs.SCORE).is_file()):
                score_run(run, job, state.best_step, budget, refit=not was_finished)
            reporting.sum_up(run, job, state)
        reporting.write_report(run)
    return not state.keeps_start


def _restore(run: Path, job: Job) -> tuple[TrainState, LoopState] | None:
    if runs.has_weights(run) and not has_checkpoint(run / runs.STATE):
        raise InputError(
            f"{run / runs.STATE} is missing or empty, and training from step 0 would replace "
            f"the model; restore that folder, or start a new run with --init-from {run}"
        )
    restored = restore_checkpoint(run / runs.STATE, partial(blank_state, job.model, job.train))
    if restored is None:
        return None
    arrays, state = restored[0], LoopState(**migrate.loop_state(run, restored[1]))
    if not runs.has_weights(run):
        runs.write_weights(run, weights_of(arrays, job.frozen() if job.frozen else None))
        note(f"the model's weights were missing; they are now those of step {state.step:,}")
        if state.was_better_before:
            warn(f"step {state.best_step:,} had validated better, and its weights are gone")
            state.best_step, state.best_rank = state.step, None
    return arrays, state


def _start(run: Path, job: Job, hardware: Hardware) -> tuple[TrainState, LoopState]:
    if runs.has_begun(run):
        note("there is no checkpoint yet; starting again from step 0")
    check_state_fits(hardware, job.model, job.train, job.train.validate_start)
    return init_state(job.initial_weights(), job.train), LoopState(budget=job.settings.train.budget)


def _take_up_budget(job: Job, state: LoopState) -> None:
    """--resume may have raised it."""
    if state.budget != job.settings.train.budget:
        extend(state, job.train, len(job.pairs))
        state.budget = job.settings.train.budget
    if state.finished:
        note(f"already finished at step {state.step:,}; a larger budget would take it further")
    elif state.step:
        note(f"resuming after step {state.step:,}")


def _send_job_to_followers(run: Path, position: Position | None) -> None:
    """Send the files that say what the job is, so that hosts need share no disk."""
    if jax.process_count() > 1:
        paths = [run / runs.RECORD, *run.glob("model/*")]
        wanted = [it for it in paths if it.is_file() and ".safetensors" not in it.suffixes]
        files = {path.name: path.read_bytes().hex() for path in wanted}
        hosts.exchange([str(run), files, position])


@explaining_memory(LESS_MEMORY)
def follow(own: Request) -> Path:
    """Step along with process 0, and return its run's folder."""
    with deferred_stop() as stop:
        warn_of_unused_gpu()
        run, files, position = hosts.exchange()[0]
        if position:  # or else the run had finished already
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
        record = runs.read_record(copy)
        try:
            return resumed_job(copy, replace(record, request=record.request.moved_to(own)))
        except InputError as error:
            raise InputError(
                f"every process needs the same pairs as process 0, but {error}"
            ) from error

"""Time a few seconds of `train`'s own loop, on the job that was asked about.

Call `run_trial` in a fresh process, so that the imports and the peak memory are those of a run.
"""

import io
import math
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp

from flax_transformer import runs
from flax_transformer.data.batches import Batches, Layout
from flax_transformer.data.packing import Shape
from flax_transformer.devices.cuda import warn_of_unused_gpu
from flax_transformer.devices.hardware import detect
from flax_transformer.devices.memory import (
    check_fits,
    explaining_memory,
)
from flax_transformer.devices.process import tune_process
from flax_transformer.devices.speed import training_rate
from flax_transformer.errors import InputError, note, warn
from flax_transformer.fast.search.buckets import batch_rows
from flax_transformer.fast.training.stepper import LESS_MEMORY
from flax_transformer.jobs.prepare import Prepared, prepare
from flax_transformer.jobs.reporting import write_report
from flax_transformer.jobs.request import Request
from flax_transformer.jobs.setup import make_loop, make_stepper, new_state
from flax_transformer.planning.workload import Costs, Workload
from flax_transformer.training.budget import Budget, LoopState
from flax_transformer.training.validation import SetScorer

TIMED_SECONDS = 8  # of steps; long enough to average out a machine's jitter


def run_trial(request: Request, timed: bool) -> tuple[Workload, Costs | None]:
    """Without `timed`, this only fills the caches. A model that does not fit has no costs."""
    tune_process()
    prepared = prepare(request, training_rate(detect()))
    if not timed:
        warn_of_unused_gpu()
        note("\n".join([*prepared.kept.summary.lines(), "compiling, then timing a few real steps"]))
    began = time.monotonic()
    work = Workload.of(prepared)
    counting = time.monotonic() - began
    try:
        with (
            explaining_memory(LESS_MEMORY),
            TemporaryDirectory() as folder,
            redirect_stderr(io.StringIO()),
        ):
            costs = _measure(Path(folder), prepared, work, TIMED_SECONDS * timed)
    except InputError as error:
        warn(f"the run cannot be timed on this machine: {error}")
        return work, None
    return work, costs._replace(not_once=costs.not_once + counting)


class TrialBudget(Budget):
    """One step and a validation, which pay the one-off costs; then `length` seconds, and another.

    The schedule stays at its start, where the rate is 0, so the weights stay untrained.
    """

    def __init__(self, usual: Budget, length: float) -> None:
        config = replace(usual.config, minutes=None)
        super().__init__(config, usual.corpus_pairs, usual.started)
        self.length, self.resumed_at = length, 0.0

    def advance(self, state: LoopState, reserve: float) -> None:
        if state.step == 2:
            self.resumed_at = self.seconds()
        over = state.step > 2 and self.seconds() - self.resumed_at >= self.length
        state.progress = float(over or not self.length)

    def validation_due(self, state: LoopState) -> bool:
        return state.step == 1 or state.progress >= 1

    def checkpoint_due(self, state: LoopState, saved_at: float) -> bool:
        return False


class OneShape(NamedTuple):
    batches: Batches
    shape: Shape

    def epoch(self, number: int) -> Iterator[Layout]:
        return (layout for layout in self.batches.epoch(number) if layout.shape == self.shape)


def _measure(run: Path, prepared: Prepared, work: Workload, seconds: float) -> Costs:
    value_bytes = jnp.dtype(detect().dtype(prepared.train.precision)).itemsize
    check_fits(work.peak_bytes(value_bytes), LESS_MEMORY)
    runs.write_architecture(run, prepared.saved, prepared.tokenizer)
    stepper = make_stepper(prepared, new_state(prepared))
    loop = make_loop(run, prepared, stepper, LoopState(), time.monotonic())
    loop.budget = TrialBudget(loop.budget, seconds)
    scorers = loop.validator.scorers
    share = (
        sum(_shorten(each) * each.size for each in scorers) / loop.validator.size if scorers else 1
    )
    shape = next(iter(work.shapes))  # the commonest
    loop.train(prepared.pairs, cast(Batches, OneShape(prepared.batches, shape)))
    write_report(run)

    # Step 2 follows a save, so the steps are timed from its end.
    ends = [row["seconds"] for row in runs.read_metrics(run)[1:]] or [0]
    step = (ends[-1] - ends[0]) / max(len(ends) - 1, 1)
    mean_flops = sum(part * work.step_flops(each) for each, part in work.shapes.items())
    validation, save = loop.took.get("validation", 0), loop.took["save"]
    wider = work.peak_bytes(value_bytes) - work.step_bytes(shape, value_bytes)
    gpu = jax.local_devices()[0].memory_stats()
    return Costs(
        device=detect().name,
        not_once=loop.state.step * step + 2 * (validation + save) if seconds else 0,
        compile=loop.took["compile"],
        step=step * mean_flops / work.step_flops(shape),
        validation=validation / share,
        save=save,
        peak_bytes=_peak_resident_bytes() + (0 if gpu else wider),
        gpu_bytes=gpu["peak_bytes_in_use"] + wider if gpu else None,
    )


def _shorten(scorer: SetScorer) -> float:
    """Cut a validation down to a part that runs the same programs, and return that part's share."""
    lengths = scorer.tokens.lengths
    # These weights would write on to the limit; trained ones stop about where references do.
    scorer.search = replace(scorer.search, limit=math.ceil(lengths[:, 1].mean()))
    rows = partial(batch_rows, detect(), width=scorer.width, search=scorer.search)
    count = 4 * rows(len(lengths))
    while rows(count) < rows(len(lengths)):
        count *= 2
    share = min(count / len(lengths), 1)
    scorer.pairs = scorer.pairs[:count]
    scorer.batches = scorer.batches[: max(round(share * len(scorer.batches)), 1)]
    return share


def _peak_resident_bytes() -> int:
    try:
        import resource
    except ImportError:  # Windows
        import psutil

        memory = psutil.Process().memory_info()
        return getattr(memory, "peak_wset", memory.rss)
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

"""What a job costs: here, by timing a few of its steps, or on named GPUs, by its FLOPs."""

import math
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
import psutil

from flax_transformer.data.batches import Position
from flax_transformer.data.packing import Shape
from flax_transformer.devices.hardware import Hardware
from flax_transformer.devices.memory import check_fits, explaining_memory
from flax_transformer.errors import InputError, note, warn
from flax_transformer.fast.training.memory import LESS_MEMORY, forms_to_try
from flax_transformer.fast.training.stepper import Stepper
from flax_transformer.jobs.job import Job
from flax_transformer.planning.quantities import format_bytes
from flax_transformer.training import budget
from flax_transformer.training.state import init_state

COUNTED_PAIRS = 100_000  # batches are counted over this many pairs, and the rest are taken as alike
TIMED_SECONDS = 8  # of steps; long enough to average out a machine's jitter
# What a pair costs in a validation and in the final beam search, as multiples of training on it.
GREEDY_COST, BEAM_COST = 2, 6


class Cost(NamedTuple):
    steps: int | None  # None if the clock decides, and the run could not be timed
    seconds: dict[str, float]  # by kind of work; empty if they are unknown
    peak_bytes: int  # on each device


class Workload:
    """The steps of a job, counted without taking them."""

    def __init__(self, job: Job) -> None:
        self.job, self.config = job, job.train
        self.epoch_pairs, self.epoch_flops = len(job.epoch_lengths), job.epoch_flops()
        self.shapes: Counter[Shape] = Counter()
        pairs = 0
        for layout in job.batches.epoch(0):
            self.shapes[layout.shape] += 1
            pairs += sum(map(len, layout.rows))
            if pairs >= COUNTED_PAIRS:
                break
        self.epoch_steps = math.ceil(self.shapes.total() * self.epoch_pairs / pairs)
        epochs = self.config.epochs
        self.fixed_steps = epochs * self.epoch_steps if epochs else self.config.steps

    def cost_on(self, gpus: Hardware, rate: float) -> Cost:
        """At `rate` FLOPs a second. Nothing is run."""
        step, needed = self.epoch_flops / self.epoch_steps / rate, self._peak_bytes(gpus)
        steps = self._steps_within(60 * (self.config.minutes or math.inf), step)
        if needed > gpus.memory:
            warn(
                f"a step needs about {format_bytes(needed)}, and JAX can use only "
                f"{format_bytes(gpus.memory)} of one {gpus.name}; {LESS_MEMORY}"
            )
        elif self._peak_bytes(replace(gpus, memory=math.inf)) > needed:
            note("to fit this card, train will recompute layers or cut the batch, which is slower")
        return Cost(steps, {"steps": steps * step}, needed)

    def cost_here(self, hardware: Hardware, started: float) -> Cost:
        """`started` is when the command began, by `time.monotonic`."""
        needed = self._peak_bytes(hardware)
        try:
            check_fits(needed, LESS_MEMORY)
            timings = self._time_steps(hardware, started)
        except InputError as error:
            warn(f"the run cannot be timed on this machine: {error}")
            return Cost(self.fixed_steps, {}, needed)
        resident = psutil.Process().memory_info().rss if hardware.on_cpu else 0
        return Cost(*self.time_needed(*timings), max(resident, needed))

    def time_needed(self, first: float, compiling: float, step: float) -> tuple[int, dict]:
        """The steps and the seconds, if the first step ends `first` seconds into the command."""
        start_up = first + (len(self.shapes) - 1) * compiling
        sets = self.job.corpus.valid_sets
        scored = sum(min(len(each.pairs), self.config.valid_pairs) for each in sets)
        one_pass = step * self.epoch_steps * scored / self.epoch_pairs

        steps = self.fixed_steps or 0
        if minutes := self.config.minutes:
            left = 60 * minutes - budget.closing_seconds(minutes) - start_up
            if left < (least := budget.TRAINING_SHARE * 60 * minutes):
                warn("start-up takes so much of --minutes that the run will overrun; raise it")
            on_the_way = (self.config.validations - 1) * GREEDY_COST * one_pass
            steps = self._steps_within(max(left - on_the_way, least), step)
        # The loss, greedy search and beam search each compile in about half the step's time.
        passes = GREEDY_COST * self.validations(steps) + BEAM_COST
        validation = passes * one_pass + 1.5 * compiling
        return steps, {"start-up": start_up, "steps": steps * step, "validation": validation}

    def validations(self, steps: int) -> int:
        limits = budget.FEWEST_STEPS_BETWEEN, budget.MOST_STEPS_BETWEEN
        between = self.config.eval_every or np.clip(steps / self.config.validations, *limits)
        return math.ceil(steps / between)

    def _steps_within(self, seconds: float, step_seconds: float) -> int:
        return int(max(min(seconds / step_seconds, self.fixed_steps or math.inf), 1))

    def _peak_bytes(self, hardware: Hardware) -> int:
        model, config = self.job.model, self.config
        return max(forms_to_try(hardware, model, config, it)[0].bytes for it in self.shapes)

    @explaining_memory(LESS_MEMORY)
    def _time_steps(self, hardware: Hardware, started: float) -> tuple[float, float, float]:
        """Repeat the first batch. Other shapes are taken to cost in proportion to their slots."""
        note("compiling, then timing a few real steps")
        job, config = self.job, self.config
        stepper = Stepper(job.model, config, hardware, init_state(job.initial_weights(), config))
        with closing(stepper.feed(job.pairs, job.batches, Position(), job.concatenation)) as feed:
            batch = next(feed)
        ends = [time.monotonic()]
        while len(ends) < 3 or ends[-1] - ends[1] < TIMED_SECONDS:
            jax.block_until_ready(stepper.step(batch, 0.0))
            ends.append(time.monotonic())
        step = (ends[-1] - ends[1]) / (len(ends) - 2)
        slots = float(np.mean([shape.slots for shape in self.shapes.elements()]))
        return ends[1] - started, max(ends[1] - ends[0] - step, 0), step * slots / batch.shape.slots

"""The work in one `train` command, counted without doing it: its steps, shapes and FLOPs."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flax_transformer.config import STATE_BYTES, ModelConfig, TrainConfig
from flax_transformer.data.packing import Shape
from flax_transformer.jobs.prepare import Prepared
from flax_transformer.model.counts import activation_bytes, count_parameters, training_flops
from flax_transformer.training import budget

CENSUS_PAIRS = 100_000  # batches are counted over this many pairs, and the rest are taken as alike


class Costs(NamedTuple):
    """What a trial run measured, in seconds for each kind of work and in bytes."""

    device: str
    not_once: float  # of the trial's own time; the rest is what a run does once
    compile: float
    step: float
    validation: float
    save: float
    peak_bytes: int
    gpu_bytes: int | None


@dataclass(frozen=True)
class Workload:
    model: ModelConfig
    train: TrainConfig
    settings: dict[str, Any]
    synthetic: bool
    epoch_pairs: int
    epoch_tokens: int
    epoch_flops: float
    epoch_steps: int
    shapes: dict[Shape, float]  # each one's share of the steps, commonest first

    @classmethod
    def of(cls, prepared: Prepared) -> "Workload":
        lengths = prepared.epoch_lengths
        shapes: Counter[Shape] = Counter()
        pairs = 0
        for layout in prepared.batches.epoch(0):
            shapes[layout.shape] += 1
            pairs += sum(map(len, layout.rows))
            if pairs >= CENSUS_PAIRS:
                break
        return cls(
            prepared.model,
            prepared.train,
            prepared.settings,
            synthetic=bool(prepared.kept.builtins),
            epoch_pairs=len(lengths),
            epoch_tokens=int(lengths.sum(dtype=np.int64)),
            epoch_flops=prepared.epoch_flops(),
            epoch_steps=math.ceil(shapes.total() * len(lengths) / pairs),
            shapes={shape: count / shapes.total() for shape, count in shapes.most_common()},
        )

    @property
    def params(self) -> int:
        return count_parameters(self.model)

    @property
    def fixed_steps(self) -> int | None:
        """The steps of the budget, which `minutes` may cap; None if the clock alone decides."""
        return self.train.epochs * self.epoch_steps if self.train.epochs else self.train.steps

    def capped(self, steps_in_time: int) -> int:
        """The steps of a run whose `minutes` leave time for this many."""
        return max(min(steps_in_time, self.fixed_steps or steps_in_time), 1)

    def validations(self, steps: int) -> int:
        spread = np.clip(
            steps / budget.validations_in(self.train),
            budget.FEWEST_STEPS_BETWEEN,
            budget.MOST_STEPS_BETWEEN,
        )
        return math.ceil(steps / (self.train.eval_every or spread))

    def saves(self, steps: int, step_seconds: float) -> int:
        """One with each validation, and more between them if those are far apart."""
        validations = self.validations(steps)
        if every := self.train.checkpoint_every:
            shared = steps // math.lcm(every, self.train.eval_every or steps)
            return validations + steps // every - shared
        between = steps * step_seconds / validations
        return validations * (1 + int(between // budget.CHECKPOINT_SECONDS))

    def step_flops(self, shape: Shape) -> float:
        """What a step computes, padding and all."""
        return shape.rows * training_flops(self.model, np.array([[shape.source, shape.target]]))

    def step_bytes(self, shape: Shape, value_bytes: int) -> int:
        """An estimate of the training state and the activations of one step."""
        part = (math.ceil(shape.rows / self.train.accumulate), shape.source, shape.target)
        return STATE_BYTES * self.params + activation_bytes(self.model, part, value_bytes)

    def peak_bytes(self, value_bytes: int) -> int:
        return max(self.step_bytes(shape, value_bytes) for shape in self.shapes)

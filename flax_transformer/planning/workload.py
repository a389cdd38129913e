"""The work in one `train` command, counted without doing it: its steps, shapes and FLOPs."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np

from flax_transformer.data.packing import Shape
from flax_transformer.devices.hardware import Hardware
from flax_transformer.fast.training.memory import step_bytes
from flax_transformer.jobs.job import Job
from flax_transformer.model.counts import count_parameters, training_flops
from flax_transformer.training.budget import FEWEST_STEPS_BETWEEN, MOST_STEPS_BETWEEN

COUNTED_PAIRS = 100_000  # batches are counted over this many pairs, and the rest are taken as alike


@dataclass(frozen=True)
class Workload:
    job: Job
    epoch_pairs: int
    epoch_tokens: int
    epoch_flops: float
    epoch_steps: int
    shapes: dict[Shape, float]  # each one's share of the steps, commonest first

    @classmethod
    def of(cls, job: Job) -> Self:
        lengths, pairs = job.epoch_lengths, 0
        shapes: Counter[Shape] = Counter()
        for layout in job.batches.epoch(0):
            shapes[layout.shape] += 1
            pairs += sum(map(len, layout.rows))
            if pairs >= COUNTED_PAIRS:
                break
        return cls(
            job,
            epoch_pairs=len(lengths),
            epoch_tokens=int(lengths.sum(dtype=np.int64)),
            epoch_flops=job.epoch_flops(),
            epoch_steps=math.ceil(shapes.total() * len(lengths) / pairs),
            shapes={shape: count / shapes.total() for shape, count in shapes.most_common()},
        )

    @property
    def params(self) -> int:
        return count_parameters(self.job.model)

    @property
    def fixed_steps(self) -> int | None:
        """The steps of the budget, which `minutes` may cap; None if the clock alone decides."""
        train = self.job.train
        return train.epochs * self.epoch_steps if train.epochs else train.steps

    def steps_within(self, seconds: float, step_seconds: float) -> int:
        return int(max(min(seconds / step_seconds, self.fixed_steps or math.inf), 1))

    def validations(self, steps: int) -> int:
        train = self.job.train
        usual = np.clip(steps / train.validations, FEWEST_STEPS_BETWEEN, MOST_STEPS_BETWEEN)
        return math.ceil(steps / (train.eval_every or usual))

    @property
    def validation_steps(self) -> float:
        """How many steps would train on as many pairs as a validation scores."""
        most = self.job.train.valid_pairs
        scored = sum(min(len(each.pairs), most) for each in self.job.corpus.valid_sets)
        return scored * self.epoch_steps / self.epoch_pairs

    def step_flops(self, shape: Shape) -> float:
        """What a step computes, padding and all."""
        return shape.rows * training_flops(self.job.model, np.array([[shape.source, shape.target]]))

    def peak_bytes(self, hardware: Hardware) -> int:
        """On each device, by formula."""
        return max(step_bytes(hardware, self.job.model, self.job.train, it) for it in self.shapes)

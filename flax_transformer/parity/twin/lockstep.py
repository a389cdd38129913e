"""Training both frameworks side by side, from the same weights on the same pairs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from flax_transformer.config import TrainConfig
from flax_transformer.data.batches import Layout, PackedBatches, Position, read_from
from flax_transformer.data.packing import Shape
from flax_transformer.fast.model import FastPaths
from flax_transformer.model.weights import Params
from flax_transformer.parity.report import Check
from flax_transformer.parity.twin.precision import computing_in, threads_for
from flax_transformer.parity.twin.subject import LONGEST_LABELS, LONGEST_SOURCE, Subject
from flax_transformer.parity.twin.tolerances import worst_of_each
from flax_transformer.parity.twin.trainers import Trainers, optimised_step, plain_step

STEPS = 200  # as long as the tolerance is made for
# At ten times this rate, two right models part.
RECIPE = TrainConfig(steps=STEPS, lr=3e-3, warmup=0.1)
# Layers other than the classic ones get a lower rate, since T5's training is chaotic at that one.
# Their gradients then stay larger, so the limit is higher, to leave some steps unclipped.
GENTLE_RECIPE = replace(RECIPE, lr=RECIPE.lr / 10, clip_norm=2.0)
SHAPE = Shape(rows=6, source=LONGEST_SOURCE, target=LONGEST_LABELS)

BATCH_TOKENS = 512


@dataclass(frozen=True)
class Lockstep:
    """The curves end at the first step that differs."""

    checks: list[Check]
    flax_losses: list[float]
    torch_losses: list[float]
    clipped_steps: int
    params: Params


def long_run(subject: Subject, recipe: TrainConfig = RECIPE) -> Lockstep:
    """200 steps on two batches in turn, which are few enough to learn in that time."""
    rows = [[index] for index in range(2 * SHAPE.rows)]
    layouts = [Layout(rows[step % 2 :: 2], SHAPE) for step in range(STEPS)]
    return _train(subject, recipe, layouts, f"{STEPS} steps", plain_step)


def train_in_lockstep(subject: Subject, steps: int) -> Lockstep:
    """Train in float64: Flax on packed batches, and the twin on the same pairs padded."""
    lengths = np.array([(len(source), len(labels)) for source, labels in subject.pairs], np.int32)
    batches = PackedBatches(lengths, BATCH_TOKENS, subject.seed)
    layouts = [layout for layout, _ in islice(read_from(batches, Position()), steps)]
    # A trained model has small, sharp minima, which the usual rate would throw it out of.
    recipe = TrainConfig(steps=steps, lr=1e-4 if subject.trained else RECIPE.lr)
    subject = replace(subject, fast=FastPaths())
    return _train(subject, recipe, layouts, "lockstep", optimised_step)


def without_dropout(subject: Subject) -> Subject:
    return subject.with_settings(dropout=0.0, inner_dropout=None)


def _train(
    subject: Subject, recipe: TrainConfig, layouts: Sequence[Layout], label: str, step: Callable
) -> Lockstep:
    steps = len(layouts)
    checks: list[Check] = []
    with computing_in("float64"), threads_for(subject.size):
        trainers = Trainers(without_dropout(subject), recipe, "float64", label, step)
        for done, layout in enumerate(layouts, 1):
            trainers.step(layout, (done - 1) / steps)
            new = trainers.check_metrics()
            # The first step has a rate of 0, so a fault in the update shows on the second.
            if done <= 2 or done % 50 == 0 or done == steps:
                new += trainers.check_tensors()
            checks = worst_of_each(checks + new)
            if not all(check.ok for check in new):
                break
            if done % STEPS == 0:
                trainers.align()  # rounding grows with every step, and in the end would part them
        return Lockstep(
            checks,
            [float(metrics.loss) for metrics in trainers.flax_metrics],
            [metrics.loss for metrics in trainers.torch_metrics],
            sum(metrics.grad_norm > recipe.clip_norm for metrics in trainers.torch_metrics),
            trainers.params,
        )

"""Timing a `Stepper`."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from benchmarks.timing import per_second
from flax_transformer.fast.training.feed import padded
from flax_transformer.fast.training.stepper import Stepper


def warm_up(stepper: Stepper, feed: Iterator[Any], shapes: Sequence[Any]) -> float:
    """Seconds spent compiling. A shape's first step faults its memory in, so each takes one."""
    began = time.perf_counter()
    for shape in shapes:
        stepper.compile(padded(shape, stepper.hardware.count, stepper.config))
    seconds = time.perf_counter() - began
    for shape in stepper.compiled:
        jax.block_until_ready(stepper.step(next(r for r in feed if r.shape == shape), 0.5))
    return seconds


def speed(stepper: Stepper, feed: Iterator[Any], seconds: float) -> float:
    """With packing and the transfer to the device, as in `train`."""
    queued = []

    def step() -> int:
        ready = next(feed)
        queued.append(stepper.step(ready, 0.5))
        jax.block_until_ready(queued[-2:-1])  # the host stays one step ahead
        return ready.tokens

    speed = per_second(step, seconds, lambda: jax.block_until_ready(queued[-1]))
    if not np.isfinite(queued[-1].loss):
        raise FloatingPointError("the loss is not finite")
    return speed

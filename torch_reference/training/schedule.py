"""The learning rate: a linear warm-up, then a cosine."""

import math

from ..config import TrainConfig


def warmup_cosine(progress: float, warmup: float, num_cycles: float = 0.5) -> float:
    """The share of the peak rate at `progress`, which runs from 0 to 1. From 1 on it is 0."""
    if progress < warmup:
        return progress / warmup
    if progress >= 1:
        return 0.0
    return 0.5 * (1 + math.cos(2 * math.pi * num_cycles * (progress - warmup) / (1 - warmup)))


def learning_rate(progress: float, config: TrainConfig) -> float:
    """Step n of N, counted from 0, has progress n / N. Its warm-up is a whole number of steps."""
    warmup = config.warmup
    if config.steps:
        warmup = int(warmup * config.steps + 1e-9) / config.steps
    return config.lr * warmup_cosine(progress, warmup, config.num_cycles)

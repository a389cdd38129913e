"""The learning rate: a linear warm-up, then a cosine."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from flax_transformer.config import TrainConfig


def warmup_cosine(
    progress: Float[ArrayLike, "..."], warmup: float, num_cycles: float = TrainConfig.num_cycles
) -> Float[Array, "..."]:
    """The share of the peak rate at `progress`, which runs from 0 to 1. From 1 on it is 0."""
    rising = progress / (warmup or 1)
    falling = 0.5 * (1 + jnp.cos(2 * jnp.pi * num_cycles * (progress - warmup) / (1 - warmup)))
    return jnp.select([jnp.less(progress, warmup), jnp.less(progress, 1)], [rising, falling], 0)


def learning_rate(progress: Float[ArrayLike, "..."], config: TrainConfig) -> Float[Array, "..."]:
    """Step n of N, counted from 0, has progress n / N. Its warm-up is a whole number of steps."""
    warmup = config.warmup
    if config.steps:
        warmup = int(warmup * config.steps + 1e-9) / config.steps
    return config.lr * warmup_cosine(progress, warmup, config.num_cycles)

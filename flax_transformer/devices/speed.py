"""How fast the hardware trains, roughly. This only serves to pick default sizes for `--minutes`."""

import math
import time
from functools import cache
from statistics import median

import jax
import jax.numpy as jnp

from flax_transformer.devices.hardware import Hardware

# The side of the timed matrix, and the share of its product's rate that training is taken to reach.
CPU_SIZE, CPU_SHARE = 256, 0.4
GPU_SIZE, GPU_SHARE = 2048, 0.2
TIMED_SECONDS = 0.2


@cache
def training_rate(hardware: Hardware) -> float:
    """FLOPs a second, from a timed product. Rounding to a power of √2 lets most runs agree."""
    if hardware.on_cpu:
        product = _product_rate(128 * hardware.cores, CPU_SIZE, jnp.float32)
        rate = CPU_SHARE * product * jax.process_count()
    else:
        product = _product_rate(4 * GPU_SIZE, GPU_SIZE, hardware.dtype("auto"))
        rate = GPU_SHARE * product * hardware.count
    return 2 ** (round(2 * math.log2(rate)) / 2)


def _product_rate(rows: int, size: int, dtype: jax.typing.DTypeLike) -> float:
    x, matrix = jnp.ones((rows, size), dtype), jnp.ones((size, size), dtype)
    times: list[float] = []
    while sum(times[1:]) < TIMED_SECONDS:  # the first product also compiles
        began = time.perf_counter()
        (x @ matrix).block_until_ready()
        times.append(time.perf_counter() - began)
    return 2 * rows * size**2 / median(times[1:])

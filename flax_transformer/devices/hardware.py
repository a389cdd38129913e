"""One description of the hardware. Every choice that depends on the machine is made from it."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from flax_transformer.config import Precision
from flax_transformer.devices.cards import Card
from flax_transformer.devices.cuda import start_devices
from flax_transformer.devices.memory import memory_bytes

BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}  # the last is Arm's
JAX_SHARE = 0.75  # of a GPU's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise
# The side of a timed matrix, and the share of its product's rate that training is taken to reach.
CPU_SIZE, CPU_SHARE = 256, 0.4
GPU_SIZE, GPU_SHARE = 2048, 0.2
TIMED_SECONDS = 0.2


@dataclass(frozen=True)
class Hardware:
    name: str
    on_cpu: bool
    has_bf16: bool
    memory: float  # bytes that JAX may use on each device
    count: int = 1  # devices, in all processes together
    cores: int = 1  # of this host

    @classmethod
    def of(cls, card: Card, count: int = 1) -> Self:
        """Cards that this machine need not have."""
        return cls(
            card.name, False, card.bf16, JAX_SHARE * (card.memory_gb or math.inf) * 1e9, count
        )

    def precision(self, asked: Precision) -> Precision:
        """`auto` follows from what the processor says of itself, and never from a timing."""
        if asked != "auto":
            return asked
        return "bf16" if self.has_bf16 else "float32"

    def dtype(self, precision: Precision) -> DTypeLike:
        """Of the activations. A CPU has bf16 units for products alone, so it keeps float32."""
        narrow = self.precision(precision) == "bf16" and not self.on_cpu
        return jnp.bfloat16 if narrow else jnp.float32

    def rounds_products(self, precision: Precision) -> bool:
        """Whether the factors of products are bf16 while the activations are not."""
        return self.precision(precision) == "bf16" and self.on_cpu

    def has_cudnn(self, precision: Precision, head_dim: int) -> bool:
        """Whether cuDNN's attention takes heads of this size and precision here."""
        suits = self.dtype(precision) == jnp.bfloat16 and head_dim % 8 == 0 and head_dim <= 128
        return suits and self.has_bf16


def detect() -> Hardware:
    """This machine. It starts JAX's devices, so several processes must have joined before."""
    start_devices()
    device, count = jax.local_devices()[0], jax.device_count()
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    on_cpu = device.platform == "cpu"
    name = f"CPU, {cores} cores" if on_cpu else f"{device.device_kind} ({device.platform})"
    if count > 1:
        name += f", {count} devices"
    if jax.process_count() > 1:
        name += f" in {jax.process_count()} processes"
    if on_cpu:  # its devices share the host's memory
        memory = memory_bytes() / jax.local_device_count()
        return Hardware(name, True, cpu_has_bf16(), memory, count, cores)
    return Hardware(name, False, gpu_has_bf16(device), memory_bytes(), count, cores)


def cpu_has_bf16() -> bool:
    """Only Linux lists the flags. The variable lets a test stand in for another processor."""
    listing = Path(os.environ.get("FLAX_TRANSFORMER_CPUINFO", "/proc/cpuinfo"))
    return listing.exists() and not BF16_FLAGS.isdisjoint(listing.read_text().split())


def gpu_has_bf16(device: object) -> bool:
    """NVIDIA's GPUs have it from compute capability 8.0 on; a T4, at 7.5, only emulates it."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return major.isdecimal() and int(major) >= 8


@cache
def training_rate(hardware: Hardware) -> float:
    """FLOPs a second, roughly, from a timed product. It only serves to size jobs by `--minutes`."""
    if hardware.on_cpu:
        rows, size, share = 128 * hardware.cores, CPU_SIZE, CPU_SHARE * jax.process_count()
    else:
        rows, size, share = 4 * GPU_SIZE, GPU_SIZE, GPU_SHARE * hardware.count
    x, matrix = (jnp.ones((count, size), hardware.dtype("auto")) for count in (rows, size))
    times: list[float] = []
    while sum(times[1:]) < TIMED_SECONDS:  # the first product also compiles
        began = time.perf_counter()
        (x @ matrix).block_until_ready()
        times.append(time.perf_counter() - began)
    rate = share * 2 * rows * size**2 / median(times[1:])
    return 2 ** (round(2 * math.log2(rate)) / 2)  # a power of √2, so that most runs agree


@contextmanager
def without_tf32(hardware: Hardware | None = None) -> Iterator[None]:
    """A GPU would otherwise round the factors of a float32 product to 10 bits."""
    on_cpu = (hardware or detect()).on_cpu
    with nullcontext() if on_cpu else jax.default_matmul_precision("float32"):
        yield

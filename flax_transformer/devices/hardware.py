"""The machine under JAX: what it is, and what it can do."""

import math
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from flax_transformer.errors import install_hint, warn

# These give a small model's rough rate of training, which only picks default sizes.
GPU_FLOPS = {"float32": 2e12, "bf16": 2e13}
CPU_SHARE = 0.4  # of the rate of one of its products
TIMED_SIZE, TIMED_SECONDS = 256, 0.2

BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}  # the last is Arm's

# Leave only reductions to YNNPACK. Products then go to Eigen, which shares small ones out better.
EIGEN_PRODUCTS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
EIGEN_UP_TO = 128  # the model's width
WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}  # for the casts between bf16 products

NVIDIA_DEVICES = ("/dev/nvidia0", "/proc/driver/nvidia/gpus", "/usr/lib/wsl/lib/libcuda.so")


def describe_device() -> str:
    device = jax.local_devices()[0]
    name = f"{device.device_kind} ({device.platform})"
    if device.platform == "cpu":
        name = f"CPU, {cpu_cores()} cores"
    if jax.device_count() > 1:
        name += f", {jax.device_count()} devices"
    return f"{name} in {jax.process_count()} processes" if jax.process_count() > 1 else name


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def cpu_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def training_rate() -> float:
    """FLOPs a second, by which `minutes` become sizes.

    A CPU is timed, and the result rounded to a power of √2 so that most runs get the same. A GPU
    is not, since its peak says little of a small model.
    """
    if not on_cpu():
        return GPU_FLOPS[resolve_precision("auto")] * jax.device_count()
    rate = CPU_SHARE * _product_rate() * jax.process_count()
    return 2 ** (round(2 * math.log2(rate)) / 2)


def _product_rate() -> float:
    """That of a small float32 product. A large one gains from wide vectors far more than a step."""
    rows, matrix = jnp.ones((128 * cpu_cores(), TIMED_SIZE)), jnp.ones((TIMED_SIZE, TIMED_SIZE))
    times: list[float] = []
    while sum(times[1:]) < TIMED_SECONDS:  # the first product also compiles
        began = time.perf_counter()
        (rows @ matrix).block_until_ready()
        times.append(time.perf_counter() - began)
    return 2 * rows.size * TIMED_SIZE / median(times[1:])


def resolve_precision(precision: str) -> str:
    """`auto` follows from what the processor says of itself, and never from a timing."""
    if precision != "auto":
        return precision
    has_units = cpu_has_bf16() if on_cpu() else has_bf16(jax.local_devices()[0])
    return "bf16" if has_units else "float32"


def compute_dtype(precision: str) -> DTypeLike:
    """Of the activations. A CPU has bf16 units for products alone, so there they stay float32."""
    return jnp.bfloat16 if resolve_precision(precision) == "bf16" and not on_cpu() else jnp.float32


def rounds_products(precision: str) -> bool:
    """Whether this precision calls for `FastPaths.bf16_products`."""
    return on_cpu() and resolve_precision(precision) == "bf16"


def cpu_has_bf16() -> bool:
    """Only Linux lists the flags. The variable lets a test stand in for another processor."""
    listing = Path(os.environ.get("FLAX_TRANSFORMER_CPUINFO", "/proc/cpuinfo"))
    return listing.exists() and not BF16_FLAGS.isdisjoint(listing.read_text().split())


def has_bf16(device: object) -> bool:
    """NVIDIA's GPUs have it from compute capability 8.0 on; a T4, at 7.5, only emulates it."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return major.isdecimal() and int(major) >= 8


def has_cudnn(dtype: DTypeLike, head_dim: int) -> bool:
    """Whether cuDNN's attention takes heads of this size and precision here."""
    suits = jnp.dtype(dtype) == jnp.bfloat16 and head_dim % 8 == 0 and head_dim <= 128
    return suits and has_bf16(jax.local_devices()[0])


def step_options(width: int, bf16_products: bool = False) -> dict[str, Any]:
    """XLA's options for the training step of a model this wide. Eigen would widen bf16."""
    if bf16_products:
        return cpu_options(WIDE_VECTORS)
    return cpu_options(EIGEN_PRODUCTS) if width <= EIGEN_UP_TO else {}


def cpu_options(wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Those of these compiler options that this release of XLA takes; none on a GPU."""
    options = {}
    if on_cpu():
        for name, value in wanted.items():
            with suppress(jax.errors.JaxRuntimeError):
                jax.jit(jnp.negative).lower(1.0).compile({name: value})
                options[name] = value
    return options


@contextmanager
def without_tf32() -> Iterator[None]:
    """A GPU would otherwise round the factors of a float32 product to 10 bits."""
    with nullcontext() if on_cpu() else jax.default_matmul_precision("float32"):
        yield


def has_unused_gpu() -> bool:
    asked_for_cpu = jax.config.values["jax_platforms"] == "cpu"
    present = any(Path(path).exists() for path in NVIDIA_DEVICES)
    return present and on_cpu() and not asked_for_cpu


def warn_of_unused_gpu() -> None:
    if has_unused_gpu():
        warn(
            "this machine has an NVIDIA GPU, but JAX's CUDA build is missing or cannot use it; "
            + install_hint("jax[cuda13]", "cuda")
        )

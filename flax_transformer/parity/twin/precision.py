"""Where, and in what precision, the two sides compute."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import torch

from flax_transformer.parity.difference import highest_precision

DTYPES = {"float64": jnp.float64, "float32": jnp.float32, "bf16": jnp.bfloat16}
# These compile a training step about five times as fast, into somewhat slower code.
QUICK: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):  # later releases no longer take this option
    QUICK["xla_cpu_use_fusion_emitters"] = False


@contextmanager
def computing_in(precision: str) -> Iterator[None]:
    with jax.enable_x64(precision == "float64"), highest_precision():
        yield


@contextmanager
def threads_for(parameters: int) -> Iterator[None]:
    """Keep a small twin on one thread: on a busy machine, more mostly wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1 if parameters < 20_000_000 else before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def torch_device() -> str:
    """The twin joins the Flax model on a GPU."""
    return "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"


@cache
def quick_jit(function: Callable[..., Any], *static: int) -> Callable[..., Any]:
    """`jax.jit` for a function that runs a few times, so that compiling is most of its cost."""
    options = QUICK if jax.default_backend() == "cpu" else None
    return jax.jit(function, static_argnums=static, compiler_options=options)

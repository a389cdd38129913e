"""Where, and in what precision, the two sides compute."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import jax
import jax.numpy as jnp
import torch

from flax_transformer.parity.difference import highest_precision

DTYPES = {"float64": jnp.float64, "float32": jnp.float32, "bf16": jnp.bfloat16}


@contextmanager
def computing_in(precision: str) -> Iterator[None]:
    with jax.enable_x64(precision == "float64"), highest_precision():
        yield


def torch_device() -> str:
    """The twin joins the Flax model on a GPU."""
    return "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"


def quick_jit(*static: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jax.jit` for a function that runs a few times, so that compiling is most of its cost."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @cache
        def compiled(backend: str) -> Callable[..., Any]:
            options = {"xla_backend_optimization_level": 0} if backend == "cpu" else None
            return jax.jit(function, static_argnames=static, compiler_options=options)

        return wraps(function)(lambda *args: compiled(jax.default_backend())(*args))

    return decorate

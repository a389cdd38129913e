"""Compiling a program that runs only a few times, so that compiling is most of its cost."""

from collections.abc import Callable
from typing import Any

import jax

# On a CPU these compile about five times as fast, into somewhat slower code.
QUICK: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):  # later releases no longer take this option
    QUICK["xla_cpu_use_fusion_emitters"] = False


def quick_jit(function: Callable[..., Any], *static: int) -> Callable[..., Any]:
    options = QUICK if jax.default_backend() == "cpu" else None
    return jax.jit(function, static_argnums=static, compiler_options=options)

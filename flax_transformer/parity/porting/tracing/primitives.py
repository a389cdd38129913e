"""Run one JAX primitive in float64, whatever precision the port asked for.

JAX compiles each primitive anew for each shape, which would take most of a comparison's time. So
NumPy runs the common ones, and JAX runs the rest.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "neg": np.negative,
    "square": np.square,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "tanh": np.tanh,
    "logistic": special.expit,
    "erfc": special.erfc,
    "eq": np.equal,
    "lt": np.less,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "stop_gradient": np.asarray,
}


def is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def widen(array: Any) -> Any:
    """The array in NumPy, with 64 bits for each real number. A random key stays as it is."""
    if is_key(array):
        return array
    return np.asarray(array, _wide_type(array.dtype))


def _wide_type(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype("complex128")
    return np.dtype("float64") if jnp.issubdtype(dtype, jnp.floating) else dtype


def run_wide(equation: Any, *arguments: Any) -> list[Any]:
    """The equation's results in float64."""
    primitive, name = equation.primitive, equation.primitive.name
    # The types are fixed inside a nested program, and they matter to whatever reads raw bits.
    is_nested = any("jaxpr" in key or key == "branches" for key in equation.params)
    if is_nested or name.startswith(("random_", "bitcast", "nextafter")) or "callback" in name:
        types = (atom.aval.dtype for atom in equation.invars)
        typed = [x.astype(t) if is_inexact(x) else x for x, t in zip(arguments, types, strict=True)]
        return [widen(x) for x in jax.tree.leaves(primitive.bind(*typed, **equation.params))]
    params = {
        key: _wide_type(value) if isinstance(value, np.dtype) else value
        for key, value in equation.params.items()
    }
    if all(isinstance(array, np.ndarray) for array in arguments) and not params.get("out_dtype"):
        with np.errstate(all="ignore"):
            result = _in_numpy(name, params, arguments)
        if result is not None:
            return [np.asarray(result)]
    with jax.enable_x64(True):
        return [widen(x) for x in jax.tree.leaves(primitive.bind(*arguments, **params))]


def _in_numpy(name: str, params: Mapping[str, Any], arrays: tuple[np.ndarray, ...]) -> Any:
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name](*arrays)
    match name, arrays:
        case "div", [x, y] if x.dtype.kind == "f":
            return x / y
        case "integer_pow", [x]:
            return x ** params["y"]
        case "select_n", [which, no, yes] if which.dtype == bool:
            return np.where(which, yes, no)
        case "reduce_sum", [x]:
            return x.sum(tuple(params["axes"]), x.dtype)
        case "reshape", [x] if params["dimensions"] is None:
            return x.reshape(params["new_sizes"])
        case "transpose", [x]:
            return x.transpose(params["permutation"])
        case "broadcast_in_dim", [x]:
            lengths = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
            spread = x.reshape([lengths.get(axis, 1) for axis in range(len(params["shape"]))])
            return np.broadcast_to(spread, params["shape"])
        case "convert_element_type", [x] if params["new_dtype"] == "float64" and np.isrealobj(x):
            return x.astype(np.float64, copy=False)
        case "concatenate", _:
            return np.concatenate(arrays, params["dimension"])
        case "dot_general", [x, y] if x.dtype.kind == "f" and not params["dimension_numbers"][1][0]:
            return np.tensordot(x, y, params["dimension_numbers"][0])
    return None

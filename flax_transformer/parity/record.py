"""Record what goes into and comes out of every submodule, in either framework."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import torch


def to_numpy(array: Any) -> np.ndarray:
    """An array of either framework in NumPy, with half precision widened to float32."""
    if isinstance(array, torch.Tensor):
        array = array.float() if array.dtype in (torch.bfloat16, torch.float16) else array
        return array.numpy(force=True)
    array = np.asarray(array)
    return array.astype(np.float32) if array.dtype.name in ("bfloat16", "float16") else array


@partial(
    jax.tree_util.register_dataclass,
    data_fields=["inputs", "outputs"],
    meta_fields=["name", "method", "index", "kind"],
)
@dataclasses.dataclass(frozen=True)
class Call:
    """One call of a submodule. It is a pytree, so a jitted function can return it."""

    name: str  # the dotted path from the root, whose own name is ""
    method: str  # "__call__" for PyTorch's `forward`
    index: int  # how many calls of this name and method finished earlier
    kind: str  # the name of the module's class
    inputs: tuple[Any, ...]  # the arrays among the arguments, positional ones first
    outputs: tuple[Any, ...]  # the arrays in the result

    @property
    def output(self) -> Any:
        return self.outputs[0]


# Takes a finished call and its result as the module returned it; gives the result to carry on with.
Replace = Callable[[Call, Any], Any]


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | jax.Array | np.ndarray)


def named_arrays(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The arrays in nested tuples, lists, mappings and dataclasses, each with its path."""
    if is_array(value):
        yield prefix, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_arrays(item, f"{prefix}[{key!r}]")
    elif isinstance(value, tuple | list):
        for position, item in enumerate(value):
            yield from named_arrays(item, f"{prefix}[{position}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module):
        for field in dataclasses.fields(value):
            yield from named_arrays(getattr(value, field.name), f"{prefix}[{field.name!r}]")


def arrays_in(value: Any) -> tuple[Any, ...]:
    return tuple(array for _, array in named_arrays(value))


class _Recording:
    def __init__(self, replace: Replace | None, keep: Callable[[Any], Any]) -> None:
        self.calls: list[Call] = []
        self.counts: Counter[tuple[str, str]] = Counter()
        self.replace = replace
        self.keep = keep

    def arrays(self, value: Any) -> tuple[Any, ...]:
        return tuple(map(self.keep, arrays_in(value)))

    def finish(self, name: str, method: str, module: Any, inputs: tuple, result: Any) -> Any:
        index = self.counts[name, method]
        self.counts[name, method] += 1
        call = Call(name, method, index, type(module).__name__, inputs, self.arrays(result))
        if self.replace is not None:
            result = self.replace(call, result)
            call = dataclasses.replace(call, outputs=self.arrays(result))
        self.calls.append(call)
        return result


@contextmanager
def record_torch(module: torch.nn.Module, replace: Replace | None = None) -> Iterator[list[Call]]:
    """Yield a list that gains each call under `module` as it finishes.

    Values are NumPy copies, so that a later in-place operation cannot change them.
    """
    recording = _Recording(replace, lambda array: to_numpy(array).copy())
    open_inputs: list[tuple] = []

    def before(_: torch.nn.Module, args: tuple, kwargs: dict) -> None:
        open_inputs.append(recording.arrays((args, kwargs)))

    def after(name: str, child: torch.nn.Module, _: tuple, result: Any) -> Any:
        return recording.finish(name, "__call__", child, open_inputs.pop(), result)

    with ExitStack() as hooks:
        for name, child in module.named_modules():
            hooks.enter_context(child.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(child.register_forward_hook(partial(after, name)))
        yield recording.calls


@contextmanager
def record_flax(replace: Replace | None = None) -> Iterator[list[Call]]:
    """Yield a list that gains each call of a Linen module's methods as it finishes.

    Under `jax.jit` or `jax.grad`, enter this inside the transformed function and return the list.
    """
    recording = _Recording(replace, lambda array: array)

    def intercept(method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
        result = method(*args, **kwargs)
        if context.method_name == "setup" or context.module.scope is None:
            return result
        name, inputs = ".".join(context.module.path), arrays_in((args, kwargs))
        return recording.finish(name, context.method_name, context.module, inputs, result)

    with nn.intercept_methods(intercept):
        yield recording.calls

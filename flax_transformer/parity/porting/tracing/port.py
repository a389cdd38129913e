"""A Linen module, an NNX module or `apply(params, x)` as a pure function of lists of arrays."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from functools import cached_property
from itertools import combinations
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import torch

from flax_transformer.errors import InputError
from flax_transformer.parity.porting.tracing.graph import Graph, is_inexact, is_key
from flax_transformer.parity.porting.tracing.original import Original, field_paths, is_image
from flax_transformer.parity.record import is_array, named_arrays, to_numpy

SEEDS = (190_001, 190_002)  # of the keys that Linen is given; unlike any that a port would make
_TRAINING = {"train": True, "training": True, "is_training": True, "deterministic": False}
_STATISTICS = ("mean", "var", "running_mean", "running_var")


class Arrays:
    """A pytree's arrays as a list. Its other leaves stay as they are."""

    def __init__(self, tree: Any) -> None:
        named, self._structure = jax.tree.flatten_with_path(tree)
        self._leaves = [(_dotted(path), leaf) for path, leaf in named]
        self.paths = [path for path, leaf in self._leaves if _is_data(leaf)]
        self.numbers = {path: leaf for path, leaf in self._leaves if type(leaf) is float}
        data = (to_numpy(x) if torch.is_tensor(x) else x for _, x in named if _is_data(x))
        self.arrays = [jnp.asarray(array) if is_array(array) else array for array in data]

    def tree(self, arrays: list[Any], numbers: Mapping[str, float] = {}) -> Any:
        """The tree with these arrays, and with other plain numbers at these paths."""
        given = iter(arrays)
        leaves = [next(given) if _is_data(x) else numbers.get(path, x) for path, x in self._leaves]
        return jax.tree.unflatten(self._structure, leaves)


class Port:
    """The port with its example inputs. With no `variables`, Linen's are shapes alone."""

    def __init__(self, module: Any, variables: Any, arguments: Any, moved: tuple, training: bool):
        self.module, self.training = module, training
        self.moved = moved  # the inputs whose channels go to the last axis
        self.arguments = Arrays(arguments)
        self.inputs = self.to_inputs(arguments)
        self._nnx = sys.modules["flax.nnx"] if _is_nnx(module) else None
        if self._nnx:
            variables, kinds = self._split_nnx(self._nnx, variables)
        elif isinstance(module, nn.Module) and variables is None:
            variables = jax.eval_shape(self._init, self.inputs)
        elif isinstance(module, nn.Module) and not {"params", "batch_stats"} & set(variables):
            variables = {"params": variables} if variables else variables
        held = Arrays(variables)
        self.leaves, self.paths, self.variables = held.arrays, held.paths, held.tree
        if isinstance(module, nn.Module):
            kinds = [path.partition(".")[0] for path in self.paths]
        elif not self._nnx:
            kinds = list(map(_kind, self.paths, self.leaves))
        self.kinds: list[str] = kinds  # "params", "batch_stats", "rngs" or another collection
        self.output_names: list[str] = []
        self.output_fields: dict[str, str] = {}
        self.graph = Graph(self.apply, self.leaves, self.inputs)
        if not self.output_names:
            raise InputError("the Flax module returns no array, so there is nothing to compare")

    def to_inputs(self, arguments: Any) -> list[Any]:
        arrays = enumerate(Arrays(arguments).arrays)
        return [jnp.moveaxis(array, 1, -1) if n in self.moved else array for n, array in arrays]

    def resized(self, inputs: list[Any], numbers: Mapping[str, float]) -> "Port":
        """The same port, traced for inputs of other shapes or for other plain numbers."""
        other = copy(self)
        other.arguments = Arrays(self.arguments.tree(self.arguments.arrays, numbers))
        vars(other).pop("backward", None)
        pairs = zip(inputs, self.inputs, strict=True)
        other.inputs = [jax.ShapeDtypeStruct(new.shape, old.dtype) for new, old in pairs]
        other.graph = Graph(other.apply, self.leaves, other.inputs)
        return other

    def _split_nnx(self, nnx: Any, variables: Any) -> tuple[Any, list[str]]:
        definition, state = nnx.split(self.module)
        # Mapping over the state makes new Variables, so an update cannot reach the user's.
        module = nnx.merge(definition, jax.tree.map(lambda leaf: leaf, state))
        if variables is not None:
            nnx.update(module, nnx.state(variables) if _is_nnx(variables) else variables)
        if self.training:
            module.train()
        self._definition, state = nnx.split(module)
        types = {nnx.Param: "params", nnx.BatchStat: "batch_stats", nnx.RngState: "rngs"}
        return state, [
            next((kind for base, kind in types.items() if isinstance(variable, base)), "other")
            for variable in jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, nnx.Variable))
            for _ in filter(_is_data, jax.tree.leaves(variable))
        ]

    def _call_arguments(self, inputs: list[Any]) -> tuple[tuple, dict[str, Any]]:
        args, kwargs = self.arguments.tree(inputs)
        plain = is_function(self.module)
        signature = inspect.signature(self.module if plain else self.module.__call__)
        for parameter in list(signature.parameters.values())[len(args) + plain :]:
            needed = self.training or parameter.default is parameter.empty
            if parameter.name in _TRAINING and needed and "method" not in kwargs:
                kwargs.setdefault(parameter.name, _TRAINING[parameter.name] == self.training)
        return args, kwargs

    def _init(self, inputs: list[Any]) -> Any:
        args, kwargs = self._call_arguments(inputs)
        kwargs = {key: value for key, value in kwargs.items() if key not in ("rngs", "mutable")}
        return self.module.init(_keys(), *args, **kwargs)

    def call(self, leaves: list[Any], inputs: list[Any]) -> tuple[Any, Any]:
        """The port's result, and its variables afterwards."""
        args, kwargs = self._call_arguments(inputs)
        variables = self.variables(leaves)
        if self._nnx:
            module = self._nnx.merge(self._definition, variables)
            return module(*args, **kwargs), self._nnx.state(module)
        if is_function(self.module):
            return self.module(variables, *args, **kwargs), variables
        kwargs = {"rngs": _keys(), **kwargs, "mutable": nn.DenyList("params")}
        result, changed = self.module.apply(variables, *args, **kwargs)
        return result, {**variables, **changed}

    def apply(self, leaves: list[Any], inputs: list[Any]) -> list[Any]:
        result = self.call(leaves, inputs)[0]
        named = dict(named_arrays(result))
        # A plain number is an output too, and so is an array in a container of the port's own.
        known = set(map(id, named.values()))
        for path, leaf in jax.tree.leaves_with_path(result):
            if isinstance(leaf, jax.Array | float) and id(leaf) not in known:
                named[jax.tree_util.keystr(path)] = jnp.asarray(leaf)
        outputs = {name: array for name, array in named.items() if not is_key(array)}
        self.output_names, self.output_fields = list(outputs), field_paths(result)
        return list(outputs.values())

    @cached_property
    def backward(self) -> Graph:
        """The gradient of each leaf and input. It takes the inputs, then a cotangent per output."""

        def total(leaves: list[Any], arrays: list[Any]) -> tuple[Any, list]:
            outputs = self.apply(leaves, arrays[: len(self.inputs)])
            pairs = zip(outputs, arrays[len(self.inputs) :], strict=True)
            return sum((output * cotangent).real.sum() for output, cotangent in pairs), []

        shapes = [self.graph.shapes[value] for value in self.graph.outputs]
        cotangents = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        try:
            return gradient_graph(total, self.leaves, self.inputs + cotangents, len(self.inputs))
        except (ValueError, NotImplementedError) as error:
            message = f"JAX cannot differentiate the port ({error}); pass gradients=False"
            raise InputError(message) from error

    def params(self, leaves: list[Any]) -> Any:
        """The parameters among these leaves, in the tree that the port's optimizer expects."""
        kept = [x if kind == "params" else None for x, kind in zip(leaves, self.kinds, strict=True)]
        if is_function(self.module):
            return jax.tree.map(lambda x: x if is_array(x) else None, self.variables(kept))
        tree = self.variables(leaves)
        return self._nnx.filter_state(tree, self._nnx.Param) if self._nnx else tree["params"]

    @cached_property
    def own_leaves(self) -> list[Any]:
        """The values that the port itself gives its variables."""
        if isinstance(self.module, nn.Module):
            return Arrays(jax.jit(self._init)(self.inputs)).arrays
        return [leaf if is_array(leaf) else jnp.zeros_like(leaf) for leaf in self.leaves]


def gradient_graph(function: Callable, leaves: list, arrays: list, inputs: int = 0) -> Graph:
    """For a function that gives a number and a list: the gradients, and then that list.

    There is a gradient for each leaf and for the first `inputs` arrays. Integers stand for theirs.
    """

    def gradients(leaves: list[Any], arrays: list[Any]) -> list[Any]:
        given = leaves + arrays[:inputs]

        def value(free: dict[int, Any]) -> Any:
            mixed = [free.get(n, array) for n, array in enumerate(leaves + arrays)]
            return function(mixed[: len(leaves)], mixed[len(leaves) :])

        free = {n: array for n, array in enumerate(given) if is_inexact(array)}
        found, rest = jax.grad(value, has_aux=True)(free)
        return [found.get(n, array) for n, array in enumerate(given)] + rest

    return Graph(gradients, leaves, arrays)


def open_ports(original: Original, module: Any, variables: Any, *arguments: Any) -> Iterator[Port]:
    """The port on each layout of (args, kwargs) that it accepts: as given, then channels last."""
    if not callable(module) or isinstance(module, type | torch.nn.Module):
        raise InputError(
            "the second argument must be an instance of a Linen or NNX module, or a function "
            f"apply(params, *inputs), but is a {type(module).__name__}"
        )
    arrays = Arrays(arguments).arrays
    images = [n for n, array in enumerate(arrays) if original.has_channels and is_image(array)]
    layouts = [moved for n in range(len(images) + 1) for moved in combinations(images, n)]
    errors: list[Exception] = []
    for moved in layouts:
        try:
            yield Port(module, variables, arguments, moved, original.training)
        except Exception as error:
            errors.append(error)
    if len(errors) < len(layouts):
        return
    if isinstance(errors[0], InputError):
        raise errors[0]
    reasons = dict.fromkeys(f"{type(e).__name__}: {str(e).partition(chr(10))[0]}" for e in errors)
    raise InputError(
        f"the Flax module fails on these inputs ({'; with channels last, '.join(reasons)}). "
        "It must run under jax.jit with these variables; if it takes other arguments than the "
        "PyTorch module, pass flax_inputs, flax_kwargs or torch_kwargs"
    ) from errors[0]


def is_function(module: Any) -> bool:
    is_module = isinstance(module, nn.Module | torch.nn.Module | type) or _is_nnx(module)
    return callable(module) and not is_module


def _is_nnx(module: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")  # already imported if the module is NNX's
    return nnx is not None and isinstance(module, nnx.Module)


def _kind(path: str, leaf: Any) -> str:
    """What a leaf among a plain function's parameters is taken to be."""
    kind = "batch_stats" if path.rpartition(".")[2] in _STATISTICS else "params"
    return kind if is_inexact(leaf) else "other"


def _keys() -> dict[str, Any]:
    # Linen falls back on "params" for any stream that it is not given.
    return {"params": jax.random.key(SEEDS[0]), "dropout": jax.random.key(SEEDS[1])}


def _is_data(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def _dotted(path: tuple) -> str:
    """A variable's path, less the `.value` of the box around it."""
    keys = [key for key in path if getattr(key, "name", "") not in ("value", "raw_value")]
    return jax.tree_util.keystr(tuple(keys), simple=True, separator=".")

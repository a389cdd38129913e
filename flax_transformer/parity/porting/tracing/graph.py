"""The port as a flat list of JAX primitives, which can be run a piece at a time.

Module hooks would miss plain functions such as `nn.relu(x)`, and NNX has no hooks. The jaxpr holds
every value, whichever library built it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from unittest import mock

import flax
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from scipy import special

from flax_transformer.errors import InputError
from flax_transformer.parity.porting.tracing.dataflow import Dataflow, Operation

HALF_TYPES = (np.dtype("float16"), np.dtype(jnp.bfloat16))
# Primitives that rearrange a tensor and leave its values alone.
MOVES = {"reshape", "transpose", "rev", "squeeze", "broadcast_in_dim", "convert_element_type"}
MOVES |= {"copy", "sharding_constraint", "stop_gradient"}

_CALLS = {"jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call"}
_CHECKPOINTS = {"remat2", "checkpoint"}
_OPAQUE = {"scan", "shard_map", "pallas_call", "reduce", "reduce_window"}  # run as one operation
_LONGEST_UNROLLED_SCAN = 128
_LIBRARIES = (Path(jax.__file__).parent, Path(flax.__file__).parent)
# JAX keeps the traces made under this switch apart from those of the user's own calls.
_WIDENING = jax.make_user_context(False)
# NumPy's forms of the common elementwise primitives, most of which go by the same name.
_ELEMENTWISE = {name: getattr(np, name) for name in ("add", "square", "sqrt", "exp", "tanh")}
_ELEMENTWISE |= {"add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative}
_ELEMENTWISE |= {"eq": np.equal, "lt": np.less, "gt": np.greater, "ge": np.greater_equal}
_ELEMENTWISE |= {"max": np.maximum, "and": np.bitwise_and, "stop_gradient": np.asarray}
_ELEMENTWISE |= {"rsqrt": lambda x: 1 / np.sqrt(x), "logistic": special.expit, "erfc": special.erfc}


@dataclass(eq=False)
class Primitive(Operation):
    apply: Callable[..., Sequence[Any]]
    params: Mapping[str, Any]
    traceback: Any = None

    def changing(self, position: int, change: Callable[[Any], Any]) -> Callable[..., Sequence[Any]]:
        """This operation, with one of its operands passed through `change` first."""
        return lambda *xs: self.apply(*xs[:position], change(xs[position]), *xs[position + 1 :])

    @property
    def line(self) -> str | None:
        """Where the port's own code asks for this operation."""
        for frame in self.traceback.frames if self.traceback else ():
            path = Path(frame.file_name)
            if path.is_relative_to(Path(__file__).parents[1]) and path != Path(__file__):
                break
            is_library = any(map(path.is_relative_to, _LIBRARIES))
            if not is_library and path != Path(__file__) and path.name != "contextlib.py":
                return f"{path.name}:{frame.line_num}"
        return None


# Functions to run in place of some of the port's operations.
Patch = Mapping[Primitive, Callable[..., Sequence[Any]]]


def at_least_float32(dtype: Any) -> Any:
    return np.dtype("float32") if dtype in HALF_TYPES else dtype


@contextmanager
def _without_half_precision() -> Iterator[None]:
    """Trace each cast to 16 bits as one to float32, so that JAX rounds no constant to 16 bits."""
    cast, eval_shape = jax.lax.convert_element_type_p, jax.eval_shape
    bind = cast.bind

    def wider(operand: Any, *, new_dtype: Any, **params: Any) -> Any:
        new_dtype = at_least_float32(new_dtype) if _WIDENING.value else new_dtype
        return bind(operand, new_dtype=new_dtype, **params)

    def plain_shapes(*args: Any, **kwargs: Any) -> Any:
        with _WIDENING(False):  # Linen runs its initializers here, and they need their own types
            return eval_shape(*args, **kwargs)

    patches = mock.patch.object(cast, "bind", wider), mock.patch("jax.eval_shape", plain_shapes)
    with patches[0], patches[1], _WIDENING(True):
        yield


class Graph(Dataflow[Primitive]):
    """A function of two lists of arrays, which returns a list of arrays."""

    products = frozenset(["dot_general", "conv_general_dilated"])

    def __init__(self, function: Callable, variables: list[Any], inputs: list[Any]) -> None:
        super().__init__()
        self.constants: dict[int, Any] = {}
        self.variables = [self.new_value(leaf.shape) for leaf in variables]
        self.inputs = [self.new_value(array.shape) for array in inputs]
        given = variables, inputs
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, at_least_float32(x.dtype)), given
        )
        with _without_half_precision(), jax.default_matmul_precision("highest"):
            jaxpr = jax.make_jaxpr(function)(*shapes)
        self.outputs = self._inline(jaxpr, self.variables + self.inputs)

    @cached_property
    def random_values(self) -> set[int]:
        return self.descendants(op.outputs[0] for op in self.ops if op.name == "random_bits")

    def _constant(self, array: Any) -> int:
        value = self.new_value(array.shape)
        self.constants[value] = widen(array)
        return value

    def _emit(self, name: str, inputs: Iterable[int], shapes: list, *details: Any) -> list[int]:
        outputs = [self.new_value(shape) for shape in shapes]
        self.add(Primitive(len(self.ops), name, tuple(inputs), tuple(outputs), *details))
        return outputs

    def _inline(self, closed: Any, arguments: list[int], caller: Any = None) -> list[int]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        constants = map(self._constant, getattr(closed, "consts", ()))
        values.update(zip(jaxpr.constvars, constants, strict=True))

        def read(atom: Any) -> int:
            if isinstance(atom, Literal):
                return self._constant(np.asarray(atom.val, atom.aval.dtype))  # type: ignore[attr-defined]
            return values[atom]

        for equation in jaxpr.eqns:
            name, params = equation.primitive.name, equation.params
            inputs = [read(atom) for atom in equation.invars]
            traceback = caller or equation.source_info.traceback
            if name in _CALLS | _CHECKPOINTS:
                # JAX caches a jitted function's body along with the lines of its first caller.
                outer = caller if name in _CHECKPOINTS else traceback
                outputs = self._inline(params.get("jaxpr") or params["call_jaxpr"], inputs, outer)
            elif name == "scan" and 0 < params["length"] <= _LONGEST_UNROLLED_SCAN:
                outputs = self._unroll(params, inputs)
            elif name not in _OPAQUE and params.keys() & {"jaxpr", "call_jaxpr"}:
                raise _unknown(name, params)
            else:
                shapes = [getattr(var.aval, "shape", ()) for var in equation.outvars]
                apply = partial(_run_wide, equation)
                outputs = self._emit(name, inputs, shapes, apply, params, traceback)
            values.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _unroll(self, scan: Mapping[str, Any], inputs: list[int]) -> list[int]:
        if "num_carry" in scan:
            first, count = scan["num_consts"], scan["num_carry"]
        elif "ft_in" in scan:  # JAX 0.11 and later
            first, count, _ = map(len, scan["ft_in"].unpack())
        else:
            raise _unknown("scan", scan)
        shared, carry = inputs[:first], inputs[first : first + count]
        results = {}
        for step in range(scan["length"])[:: -1 if scan["reverse"] else 1]:
            take, slices = partial(lambda step, stack: [stack[step, ...]], step), []
            for stack in inputs[first + count :]:
                shape = self.shapes[stack][1:]
                slices += self._emit("step", [stack], [shape], take, {"step": step})
            outputs = self._inline(scan["jaxpr"], shared + carry + slices)
            carry, results[step] = outputs[:count], outputs[count:]
        for column in zip(*(results[step] for step in sorted(results)), strict=True):
            shape = (len(column), *self.shapes[column[0]])
            carry += self._emit("stack", column, [shape], _stack, {})
        return carry


def _stack(*rows: Any) -> list[Any]:
    return [jnp.stack(rows) if is_key(rows[0]) else np.stack(rows)]


def _unknown(name: str, params: Mapping[str, Any]) -> InputError:
    return InputError(
        f"JAX {jax.__version__} records {name} in a form that cannot be read here (with "
        f"{', '.join(params)}); upgrade flax-transformer, or use an older JAX"
    )


class Run:
    """A graph's values in float64. Each is computed on demand, and kept until its inputs change."""

    def __init__(self, graph: Graph, variables: list, inputs: list) -> None:
        self.graph = graph
        arguments = zip(graph.variables + graph.inputs, variables + inputs, strict=True)
        # A variable that is only a shape so far is set later.
        known = {v: widen(a) for v, a in arguments if not isinstance(a, jax.ShapeDtypeStruct)}
        self.given = graph.constants | known
        self.values = dict(self.given)
        self.patch: Patch = {}

    @property
    def outputs(self) -> list[Any]:
        return [self[value] for value in self.graph.outputs]

    def all_values(self) -> dict[int, Any]:
        """Every value on the way to the outputs."""
        ops = self.graph.ancestors(self.graph.outputs)
        return self.given | {value: self[value] for op in ops for value in op.outputs}

    def __getitem__(self, value: int) -> Any:
        for op in self.graph.ancestors([value], stop=self.values):
            results = self.patch.get(op, op.apply)(*(self.values[v] for v in op.inputs))
            for output, result in zip(op.outputs, results, strict=True):
                self.values.setdefault(output, result)
        return self.values[value]

    def __setitem__(self, value: int, array: Any) -> None:
        """Hold `value` at `array` from now on."""
        self.given[value] = self.values[value] = widen(array)
        self._forget(self.graph.users[value])

    def _forget(self, ops: Iterable[Primitive]) -> None:
        waiting = list(ops)
        while waiting:
            for value in waiting.pop().outputs:
                if value in self.values and value not in self.given:
                    del self.values[value]
                    waiting += self.graph.users[value]

    def constant_operands(self, names: Sequence[str]) -> Iterator[tuple[Primitive, int, float]]:
        """(operation, position, number) for each operand that is one fixed number throughout."""
        varying = self.graph.descendants(self.graph.variables + self.graph.inputs)
        for op in (op for op in self.graph.ops if op.name in names):
            for position, value in enumerate(op.inputs):
                if value not in varying and self[value].dtype == np.float64:
                    numbers = np.unique(self[value])
                    if len(numbers) == 1:
                        yield op, position, float(numbers[0])

    def without_dropout(self) -> Patch:
        """Dropout keeps a value where `uniform < keep`, and divides by `keep`. Make `keep` 1."""
        random, users = self.graph.random_values, self.graph.users
        tests = [test for test in self.constant_operands(["lt"]) if test[0].inputs[0] in random]
        patch = {op: op.changing(position, np.ones_like) for op, position, _ in tests}
        for op, position, number in self.constant_operands(["div", "mul"]) if tests else ():
            is_selected = any(user.name == "select_n" for user in users[op.outputs[0]])
            keep = number if op.name == "div" else 1 / (number or 1)
            is_rate = position == 1 and any(np.isclose(keep, rate) for *_, rate in tests)
            if is_rate and (is_selected or op.inputs[0] in random):
                patch[op] = op.changing(position, np.ones_like)
        return patch

    @contextmanager
    def patched(self, patch: Patch) -> Iterator[None]:
        before, self.patch = self.patch, {**self.patch, **patch}
        self._forget(patch)
        try:
            yield
        finally:
            self.patch = before
            self._forget(patch)


def is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def is_seed(array: Any) -> bool:
    """Whether an input is a random key, which is typed or else a pair of unsigned integers."""
    return is_key(array) or array.dtype == "uint32"


def is_inexact(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def widen(array: Any) -> Any:
    """The array in NumPy, with 64 bits for each real number. A random key stays as it is."""
    return array if is_key(array) else np.asarray(array, _wide_type(array.dtype))


def _wide_type(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.dtype("complex128")
    return np.dtype("float64") if jnp.issubdtype(dtype, jnp.floating) else dtype


def _run_wide(equation: Any, *arguments: Any) -> list[Any]:
    """The equation's results in float64."""
    primitive, name = equation.primitive, equation.primitive.name
    # The types are fixed inside a nested program, and they matter to whatever reads raw bits.
    is_nested = any("jaxpr" in key or key == "branches" for key in equation.params)
    if is_nested or name.startswith(("random_", "bitcast", "nextafter")) or "callback" in name:
        types = (atom.aval.dtype for atom in equation.invars)
        typed = [x.astype(t) if is_inexact(x) else x for x, t in zip(arguments, types, strict=True)]
        return [widen(x) for x in jax.tree.leaves(primitive.bind(*typed, **equation.params))]
    params = dict(equation.params)
    params |= {key: _wide_type(x) for key, x in params.items() if isinstance(x, np.dtype)}
    if all(isinstance(array, np.ndarray) for array in arguments) and not params.get("out_dtype"):
        with np.errstate(all="ignore"):
            result = _in_numpy(name, params, arguments)
        if result is not None:
            return [np.asarray(result)]
    with jax.enable_x64(True):
        return [widen(x) for x in jax.tree.leaves(primitive.bind(*arguments, **params))]


def _in_numpy(name: str, params: Mapping[str, Any], arrays: tuple[np.ndarray, ...]) -> Any:
    """The common primitives, since JAX would compile each one anew for each shape."""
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

"""What each tensor does: in PyTorch it is a source of values, in the port a slot to fill.

Roles and positions come from the computation, so classes and names need not be known.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from flax_transformer.parity.porting.tracing.dataflow import Dataflow
from flax_transformer.parity.porting.tracing.graph import MOVES, Graph, Primitive, is_seed
from flax_transformer.parity.porting.tracing.original import Original
from flax_transformer.parity.porting.tracing.port import Port
from flax_transformer.parity.porting.tracing.trace import CONVOLUTIONS, LINEAR, Step, Trace
from flax_transformer.parity.record import to_numpy

_ROLES = {"mul": "scale", "rmul": "scale", "div": "scale", "add": "shift", "radd": "shift"}
_ROLES |= {"sub": "mean", "embedding": "table", "getitem": "table", "gather": "table"}
_IN_NORM = {"weight": "scale", "bias": "shift", "running_mean": "mean", "running_var": "variance"}


@dataclass(eq=False)
class Source:
    """One use of a PyTorch tensor."""

    name: str
    stored: np.ndarray
    trainable: bool
    aliases: int  # how many names the tensor has, and so how many slots it may fill
    order: int
    frozen: bool
    role: str = "idle"
    parents: frozenset[Hashable] = frozenset()
    step: Step | None = None
    view: tuple[int, int] | None = None  # offset and size, if only a slice of it is used
    matrix: np.ndarray | None = None  # as [inputs, outputs], for a linear layer or a convolution
    bias: "Source | None" = None
    bias_values: np.ndarray | None = None
    gain: "Source | None" = None  # the g of weight norm, where this tensor is its v
    folded: np.ndarray | None = None  # the matrix g·v/|v|

    @property
    def piece(self) -> Hashable:
        return self.name, self.view

    @property
    def convolves(self) -> bool:
        return self.role == "product" and bool(self.step and self.step.name in CONVOLUTIONS)


@dataclass(eq=False)
class Slot:
    """A Flax variable, or one layer's share of a variable that `scan` has stacked."""

    path: str
    leaf: int  # its position among the port's variables
    value: int  # its number in the graph
    shape: tuple[int, ...]
    kind: str
    role: str = "idle"
    parents: frozenset[Hashable] = frozenset()
    leader: "Slot | None" = None  # the matrix whose bias this is
    products: list[tuple[Primitive, int]] = field(default_factory=list)  # each with its data
    matrix_shape: tuple[int, int] | None = None
    axes: tuple[int, ...] = ()  # of the product's operand: inputs, then outputs
    operand_shape: tuple[int, ...] = ()
    moves: list[tuple[Primitive, tuple[int, ...]]] = field(default_factory=list)
    rescaled: bool = False  # whether the port multiplies or divides it before use

    def store(self, matrix: np.ndarray) -> np.ndarray:
        """The variable that acts as this [inputs, outputs] matrix: undo the port's moves on it."""
        array = matrix.reshape([self.operand_shape[axis] for axis in self.axes])
        array = array.transpose(np.argsort(self.axes))
        for op, shape_before in self.moves:
            if op.name == "transpose":
                array = array.transpose(np.argsort(op.params["permutation"]))
            elif op.name == "rev":
                array = np.flip(array, op.params["dimensions"])
            array = array.reshape(shape_before)
        return array


class Use(NamedTuple):
    """The point at which a weight, perhaps reshaped or rescaled, is applied to data."""

    op: Any
    weight: Hashable
    operand: int  # the input of `op` that carries the weight
    parents: frozenset[Hashable]  # the matrices and inputs that the data comes from directly
    rooted: bool  # whether a square root was taken on the way, as of a variance


def find_uses(flow: Dataflow, inputs: Mapping, weights: Mapping[int, Hashable]) -> Iterator[Use]:
    """Every use of a weight, in order."""
    # An input is known by its contents, since the two sides may order or name it differently.
    contents = {v: np.sort(x.real.astype(np.float32), None).tobytes() for v, x in inputs.items()}
    data: dict[int, frozenset[Hashable]] = {v: frozenset([hash(x)]) for v, x in contents.items()}
    carried = {value: {weight: False} for value, weight in weights.items()}
    for op in flow.ops:
        arriving = [(v, *item) for v in op.inputs for item in carried.get(v, {}).items()]
        sources = [data[value] for value in op.inputs if value in data]
        applied = arriving if op.name in flow.products else []
        matrices = frozenset(weight for value, weight, _ in applied if len(flow.shapes[value]) > 1)
        if sources or matrices:
            parents = frozenset().union(*sources)
            for value, weight, rooted in arriving:
                yield Use(op, weight, value, parents, rooted)
            data.update(dict.fromkeys(op.outputs, matrices or parents))
        elif arriving:
            root = op.name in ("sqrt", "rsqrt")
            onward = {weight: rooted or root for _, weight, rooted in arriving}
            carried.update({value: onward for value in op.outputs if value not in weights})


def find_sources(original: Original, skip: Collection[str]) -> list[Source]:
    trace, module = original.trace, original.module
    weights = {value: name for value, name in trace.weights.items() if name not in skip}
    tensors = {name: trace.tensors[value] for value, name in weights.items()}
    aliases = Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
    sources: list[Source] = []

    def add(name: str) -> Source:
        tensor = original.tensors[name]
        trainable = isinstance(tensor, torch.nn.Parameter)
        count = max(aliases[id(tensor)], 1)
        frozen = not tensor.requires_grad
        sources.append(Source(name, original.weights[name], trainable, count, len(sources), frozen))
        return sources[-1]

    inputs = dict(zip(trace.inputs, original.inputs, strict=True))
    biases: dict[Step, tuple[Source, np.ndarray]] = {}
    gains: dict[Step | None, Source] = {}
    for use in find_uses(trace, inputs, weights):
        step, operand, source = use.op, trace.tensors[use.operand], add(str(use.weight))
        whole = tensors[source.name]
        source.step, source.parents = step, use.parents
        source.role = _torch_role(use, operand)
        maker = trace.maker.get(use.operand)
        if source.role == "product" and _is_gain(whole.shape, operand.shape):
            source.role, gains[step] = "gain", source
        elif source.role == "product" and maker and maker.name == "weight_norm":
            source.matrix = _torch_matrix(step, operand, source.stored)
            source.folded = _torch_matrix(step, operand, to_numpy(operand))
        if operand.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr():
            continue
        if source.role in ("product", "bias") and operand.numel() < whole.numel():
            source.view = (int(operand.storage_offset()), operand.numel())
        if source.role == "bias":
            biases[step] = source, to_numpy(operand)
        elif source.role == "product":
            source.matrix = _torch_matrix(step, operand, to_numpy(operand))
    for source in sources:
        source.gain = None if source.folded is None else gains.get(source.step)
        if source.matrix is not None and source.step in biases:
            source.bias, source.bias_values = biases[source.step]
            source.bias.parents = frozenset([source.name])
    for name in sorted(tensors.keys() - {source.name for source in sources}, key=[*tensors].index):
        add(name)
    return [source for source in sources if source.stored.dtype.kind in "fc"]


def _is_gain(shape: Sequence[int], matrix: Sequence[int]) -> bool:
    """Whether a tensor that goes into a matrix is a vector that scales it."""
    return sum(n > 1 for n in shape) <= 1 < sum(n > 1 for n in matrix)


def _torch_role(use: Use, operand: torch.Tensor) -> str:
    step = use.op
    if step.name in Trace.products:
        if operand.ndim > 1:
            return "product"
        return "bias" if step.name in CONVOLUTIONS | {"linear", "addmm"} else "other"
    if step.name.endswith("_norm"):
        given = dict(step.kwargs)
        if step.name == "batch_norm" and len(step.args) == 3:
            given |= {"running_mean": step.args[1], "running_var": step.args[2]}
        return next((role for key, role in _IN_NORM.items() if given.get(key) is operand), "other")
    return "variance" if use.rooted else _ROLES.get(step.name, "other")


def _torch_matrix(step: Step, operand: torch.Tensor, weight: np.ndarray) -> np.ndarray | None:
    position = 2 if step.name == "addmm" else 1
    if step.data is None or step.argument(position, "weight") is not operand:
        return None
    if step.name in LINEAR:
        return None if weight.ndim != 2 else weight.T if step.name == "linear" else weight
    if "transpose" in step.name:
        # It equals a plain convolution of the spread-out input with the mirrored kernel.
        groups, window = step.argument(6, "groups", 1), weight.shape[2:]
        weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = weight.reshape(-1, weight.shape[2], *window)
        weight = np.flip(weight, tuple(range(2, weight.ndim)))
    return np.moveaxis(weight, (1, 0), (-2, -1)).reshape(-1, len(weight))


def find_slots(port: Port, leaves: Collection[int]) -> list[Slot]:
    """The slots for these variables, in order of first use."""
    graph = port.graph
    slots: dict[int, Slot] = {}
    for leaf in leaves:
        value = graph.variables[leaf]
        users = graph.users[value]
        stacked = users and all(op.name == "step" for op in users)
        stacked = stacked and len(users) == graph.shapes[value][0]
        for part in [op.outputs[0] for op in users] if stacked else [value]:
            slots[part] = Slot(port.paths[leaf], leaf, part, graph.shapes[part], port.kinds[leaf])

    given = zip(graph.inputs, port.inputs, strict=True)
    inputs = {value: to_numpy(array) for value, array in given if not is_seed(array)}
    used: dict[Slot, None] = {}
    results: defaultdict[int, list[Slot]] = defaultdict(list)  # each product's matrices
    for use in find_uses(graph, inputs, slots):
        op, slot = use.op, use.weight
        assert isinstance(slot, Slot)
        other = next((value for value in op.inputs if value != use.operand), use.operand)
        if slot not in used:
            used[slot] = None
            slot.parents = use.parents
            slot.role = "variance" if use.rooted else _ROLES.get(op.name, "other")
            if op.name in Graph.products and _is_gain(slot.shape, graph.shapes[use.operand]):
                slot.role = "gain"
            elif op.name in Graph.products and len(graph.shapes[use.operand]) > 1:
                slot.role = "product"
                _read_product(graph, slot, op, use.operand)
            elif slot.role == "shift":
                led = {earlier.leader for earlier in used if earlier.parents == slot.parents}
                for leader in (s for s in _summed(graph, other, results) if s not in led):
                    if leader.matrix_shape and leader.matrix_shape[1] == math.prod(slot.shape):
                        slot.role, slot.leader = "bias", leader
                        break
        if op.name in Graph.products and slot.role != "gain" and (op, other) not in slot.products:
            slot.products.append((op, other))
            results[op.outputs[0]].append(slot)
    return [*used, *(slot for slot in slots.values() if slot not in used)]


def _summed(graph: Graph, value: int, results: Mapping[int, list[Slot]]) -> list[Slot]:
    """The matrices whose product `value` is; of a sum of two products, those of the first."""
    value = _unmoved(graph, value)
    if (op := graph.maker.get(value)) and op.name == "add":
        first, second = (results.get(_unmoved(graph, term), []) for term in op.inputs)
        return first if second else []
    return results.get(value, [])


def _unmoved(graph: Graph, value: int) -> int:
    while (op := graph.maker.get(value)) and op.name in MOVES:
        value = op.inputs[0]
    return value


def _route(graph: Graph, slot: Slot, value: int) -> list[tuple[Primitive, tuple[int, ...]]] | None:
    """The steps from the slot to `value`, latest first, if they only move, scale or join it."""
    if value == slot.value:
        return []
    op = graph.maker.get(value)
    if op and op.name in MOVES | {"mul", "div", "concatenate"}:
        for before in op.inputs:
            fits = math.prod(graph.shapes[before]) == math.prod(slot.shape)
            if fits and (route := _route(graph, slot, before)) is not None:
                return [(op, graph.shapes[before]), *route]
    return None


def _read_product(graph: Graph, slot: Slot, op: Primitive, operand: int) -> None:
    moves = _route(graph, slot, operand)
    shape, side = graph.shapes[operand], op.inputs.index(operand)
    if moves and moves[0][0].name == "concatenate":
        shape = moves[0][1]
    if op.name == "dot_general":
        contracted, batch = op.params["dimension_numbers"]
        if batch[0]:
            return
        pairs = sorted(zip(contracted[1 - side], contracted[side], strict=True))
        inward = [int(axis) for _, axis in pairs]
    else:
        _, channels, *window = op.params["dimension_numbers"].rhs_spec
        inward = [*window, channels]
    if moves is not None:
        slot.rescaled = any(move.name in ("mul", "div") for move, _ in moves)
        slot.axes = (*inward, *(axis for axis in range(len(shape)) if axis not in inward))
        slot.operand_shape, slot.moves = shape, moves
        rows = math.prod(shape[axis] for axis in inward)
        slot.matrix_shape = (rows, math.prod(shape) // rows)

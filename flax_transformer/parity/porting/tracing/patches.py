"""Changes to the port's graph that undo a common fault."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from flax_transformer.parity.porting.tracing.graph import Graph, Patch, Primitive, Run

_MASKED = -999  # a score this low stands for minus infinity


def constant_operands(run: Run, ops: Sequence[Primitive], names: Sequence[str]) -> Iterator[tuple]:
    """(operation, position, number) for each operand that is one fixed number throughout."""
    graph = run.graph
    varying = graph.descendants(graph.variables + graph.inputs)
    for op in ops:
        for position, value in enumerate(op.inputs) if op.name in names else ():
            if value not in varying and run[value].dtype == np.float64:
                numbers = np.unique(run[value])
                if len(numbers) == 1:
                    yield op, position, float(numbers[0])


def _changing(op: Primitive, position: int, change: Callable[[Any], Any]) -> Callable:
    return lambda *args: op.apply(*args[:position], change(args[position]), *args[position + 1 :])


def random_values(graph: Graph) -> set[int]:
    return graph.descendants(v for op in graph.ops if op.name == "random_bits" for v in op.outputs)


def dropout_patch(run: Run) -> Patch:
    """Dropout keeps a value where `uniform < keep`, and divides by `keep`. Make `keep` 1."""
    graph, random = run.graph, random_values(run.graph)
    tests = list(constant_operands(run, [op for op in graph.ops if random & {*op.inputs}], ["lt"]))
    patch = {op: _changing(op, position, np.ones_like) for op, position, _ in tests}
    selected = {value for op in graph.ops if op.name == "select_n" for value in op.inputs}
    nearby = [op for op in graph.ops if selected & {*op.outputs} or random & {*op.inputs[:1]}]
    for op, position, number in constant_operands(run, nearby, ["div", "mul"]):
        keep = number if op.name == "div" else 1 / (number or 1)
        if position == 1 and any(np.isclose(keep, rate) for _, _, rate in tests):
            patch[op] = _changing(op, position, np.ones_like)
    return patch


def mask_patches(run: Run) -> list[Patch]:
    """Ways to invert the masks: at all the places that apply one, then at each alone."""
    singles = {
        op: _changing(op, 0 if op.name == "select_n" else 1 - position, lambda mask: mask == 0)
        for op, position, number in constant_operands(run, run.graph.ops, ["select_n", "mul"])
        if number < _MASKED
    }
    return [singles, *({op: change} for op, change in singles.items())]

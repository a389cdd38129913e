"""A computation as a list of operations on numbered values, whichever framework ran it."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Generic, TypeVar


@dataclass(eq=False)
class Operation:
    index: int
    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


Op = TypeVar("Op", bound=Operation)


class Dataflow(Generic[Op]):
    products: ClassVar[Set[str]]  # the names of the operations that apply a matrix

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.shapes: list[tuple[int, ...]] = []
        self.maker: dict[int, Op] = {}
        self.users: defaultdict[int, list[Op]] = defaultdict(list)

    def new_value(self, shape: Iterable[int]) -> int:
        self.shapes.append(tuple(shape))
        return len(self.shapes) - 1

    def add(self, op: Op) -> None:
        self.ops.append(op)
        self.maker.update(dict.fromkeys(op.outputs, op))
        for value in op.inputs:
            self.users[value].append(op)

    def ancestors(self, values: Iterable[int], stop: Container[int] = ()) -> list[Op]:
        """The operations that lead to `values` without passing one in `stop`, in order."""
        found: set[Op] = set()
        waiting = list(values)
        while waiting:
            value = waiting.pop()
            op = self.maker.get(value)
            if op is not None and op not in found and value not in stop:
                found.add(op)
                waiting += op.inputs
        return sorted(found, key=lambda op: op.index)

    def upstream(self, values: Sequence[int], stop: Container[int] = ()) -> set[int]:
        """`values`, and every value that those operations read."""
        return {*values, *(value for op in self.ancestors(values, stop) for value in op.inputs)}

    def descendants(self, values: Iterable[int]) -> set[int]:
        """`values`, and every value computed from them."""
        found = set(values)
        for op in self.ops:
            if not found.isdisjoint(op.inputs):
                found.update(op.outputs)
        return found

    @cached_property
    def depths(self) -> list[int]:
        """For each value, the most matrix products on any path to it."""
        depths = [0] * len(self.shapes)
        for op in self.ops:
            depth = max((depths[value] for value in op.inputs), default=0)
            for value in op.outputs:
                depths[value] = depth + (op.name in self.products)
        return depths

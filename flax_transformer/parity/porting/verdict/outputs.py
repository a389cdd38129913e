"""Which of the port's outputs stands for which of PyTorch's, and which entries are padding."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from flax_transformer.parity.porting.tracing.graph import Run
from flax_transformer.parity.porting.tracing.masks import error
from flax_transformer.parity.porting.tracing.original import Original
from flax_transformer.parity.porting.tracing.port import Port
from flax_transformer.parity.porting.tracing.trace import Attention, replacing
from flax_transformer.parity.record import to_numpy


class Output(NamedTuple):
    name: str  # the path within PyTorch's result
    position: int  # among the port's outputs
    axes: tuple[int, ...]  # these put the port's axes in PyTorch's order
    squeezed: bool  # whether axes of length 1 may differ

    def arrange(self, array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """The port's output in PyTorch's layout."""
        array = array.transpose(self.axes)
        same = [n for n in array.shape if n != 1] == [n for n in shape if n != 1]
        return array.reshape(shape) if same and self.squeezed else array

    def restore(self, array: np.ndarray, like: np.ndarray) -> np.ndarray:
        """An array in PyTorch's layout, in that of the port's output."""
        return array.reshape(like.transpose(self.axes).shape).transpose(np.argsort(self.axes))


def pair_outputs(original: Original, port: Port, run: Run, own_inputs: bool) -> list[Output]:
    """Pair outputs by their names or their order, and where neither tells, by their values."""
    expected = {name: to_numpy(tensor) for name, tensor in original.trace.outputs.items()}
    # Outputs with no names keep their order, unless the first already shows another convention.
    keeps_order = run.outputs[0].size == next(iter(expected.values())).size
    ranked: list[tuple] = []
    for rank, (name, wanted) in enumerate(expected.items()):
        ignored: list[Any] = [False, *original.padding.layouts(wanted.shape)]
        for position, array in enumerate(run.outputs):
            orders = [tuple(range(array.ndim))]
            if array.ndim > 2 and original.has_channels:
                orders.append((0, array.ndim - 1, *range(1, array.ndim - 1)))
            if array.ndim > 2 and own_inputs:
                orders.append((1, 0, *range(2, array.ndim)))
            # PyTorch's pooling leaves an image's height and width behind as axes of length 1.
            squeezed = own_inputs or (original.has_channels and array.ndim < wanted.ndim)
            other = port.output_names[position]
            is_namesake = name == other and ("'" in name or list(expected) == port.output_names)
            in_order = rank == position and "'" not in name + other
            for axes in orders:
                output = Output(name, position, axes, squeezed)
                gap = min(error(output.arrange(array, wanted.shape), wanted, i) for i in ignored)
                fits = output.arrange(array, wanted.shape).shape == wanted.shape
                renamed = not (is_namesake or (in_order and fits and keeps_order))
                ranked.append((renamed, gap, abs(rank - position), len(ranked), output))
    pairs: dict[str, Output] = {}
    for renamed, gap, *_, output in sorted(ranked):
        is_leftover = pairs and renamed and gap == np.inf
        if not is_leftover and all(output.position != other.position for other in pairs.values()):
            pairs.setdefault(output.name, output)
    return [pairs[name] for name in expected if name in pairs]


def padded_positions(original: Original) -> dict[str, np.ndarray]:
    """For each of PyTorch's outputs, the entries at which a right port may differ.

    A query is padding if self-attention hides the key at its own position. An entry is padding if
    such queries flow into it and no other query does. So a mean over all tokens is never padding.
    """
    trace, padding = original.trace, original.padding
    own = {a: hidden for a, hidden in padding.hidden.items() if _is_self_attention(original, a)}
    if not own:
        return {}

    def outputs(padded: int, real: int) -> dict[str, np.ndarray]:
        """The outputs if those two kinds of query attend at random (1) or to nothing (0)."""
        overrides: dict[tuple[int, str], Callable] = {}
        for attention in trace.attentions:
            shape = trace.shapes[attention.softmax.outputs[0]]
            is_padded = own[attention].reshape(*shape[:-1], 1) if attention in own else False
            weights = np.random.default_rng(0).random(shape) * np.where(is_padded, padded, real)
            overrides[attention.softmax.site] = lambda *_, w=weights, **__: torch.tensor(w)
            # Some models zero the weights of a query that sees no key, after the softmax.
            fed = trace.descendants(attention.softmax.outputs)
            operand = next(value for value in attention.mix.inputs if value in fed)
            if trace.shapes[operand][-2:] == shape[-2:] and trace[operand].size == weights.size:
                arrays = {operand: weights.reshape(trace.shapes[operand])}
                overrides |= replacing([attention.mix], arrays)
        return {name: to_numpy(x) for name, x in original.run(overrides).outputs.items()}

    neither, only_padded, only_real = outputs(0, 0), outputs(1, 0), outputs(0, 1)
    found = {}
    for name, base in neither.items():
        from_padded, from_real = (
            ~np.isclose(other[name], base, 1e-12, 0, equal_nan=True)
            for other in (only_padded, only_real)
        )
        found[name] = np.zeros(base.shape, bool)
        for entries in padding.layouts(base.shape):
            if from_padded[entries].any() and not from_real[entries].any():
                found[name] |= entries
    return found


def _is_self_attention(original: Original, attention: Attention) -> bool:
    """Whether the queries and the keys come from one sequence, under a mask that is not fixed."""
    trace = original.trace
    contents = dict(zip(trace.inputs, original.contents, strict=True))
    mixed = {other.mix.outputs[0] for other in trace.attentions}

    def upstream(value: int, stop: set[int]) -> set[int]:
        return {value, *(v for step in trace.ancestors([value], stop) for v in step.inputs)}

    def sources(value: int) -> set[Any]:
        read = upstream(value, mixed)
        return read & mixed | {contents[value] for value in read & contents.keys()}

    queries, keys = attention.scores.inputs[-2:]
    *_, rows, columns = trace.shapes[attention.softmax.outputs[0]]
    # What no step made is an input, or comes out of torch.vmap, which a trace cannot follow.
    given = upstream(attention.softmax.inputs[0], {queries, keys}) - trace.maker.keys()
    is_fixed = given <= trace.weights.keys()
    return rows == columns and sources(queries) == sources(keys) and not is_fixed

"""Find the padded positions, at which a right port may differ, by where PyTorch's mask flows."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from flax_transformer.parity.porting.arrays import masked
from flax_transformer.parity.porting.tracing.original import Original
from flax_transformer.parity.porting.tracing.trace import Attention, replacing
from flax_transformer.parity.record import to_numpy


class Padding:
    """The keys that an input makes PyTorch's attention hide from every query."""

    def __init__(self, original: Original) -> None:
        self.original, trace = original, original.trace
        self.hidden = {}  # for each attention, as [batch × heads, keys]
        self.patterns = {}  # the distinct ones among them, as [batch, keys]
        batch_sizes = {n for value in trace.inputs for n in trace.shapes[value][:2] if n}
        for attention in trace.attentions:
            scores = trace[attention.softmax.inputs[0]]
            hidden = masked(scores).all(-2).reshape(-1, scores.shape[-1])
            if not hidden.any():
                continue
            self.hidden[attention] = hidden
            for batch in (n for n in batch_sizes if len(hidden) % n == 0):
                by_head = hidden.reshape(batch, -1, scores.shape[-1])
                if (by_head == by_head[:, :1]).all():
                    self.patterns[batch, by_head[:, 0].tobytes()] = by_head[:, 0]

    def layouts(self, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
        """Each way in which the padding could lie in a tensor of this shape."""
        for pattern in self.patterns.values():
            batch, length = pattern.shape
            for axis in range(len(shape)):
                before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
                if shape[axis] == length and axis > 0 and before % batch == 0:
                    yield pattern.repeat(before // batch, axis=0).repeat(after).reshape(shape)
                if axis == 0 and shape[0] == pattern.size:
                    yield pattern.repeat(after).reshape(shape)
                if axis == 1 and shape[:2] == (length, batch):
                    yield pattern.T.repeat(after).reshape(shape)

    def in_outputs(self, whole_positions: bool = True) -> dict[str, np.ndarray]:
        """For each of PyTorch's outputs, the entries at which a right port may differ.

        A query is padding if self-attention hides the key at its own position. A position is
        padding if such queries flow into it and no other query does, so a mean over all tokens
        never is. Without `whole_positions`, any entry that a padded query flows into is padding.
        """
        own = {a: keys for a, keys in self.hidden.items() if _is_self_attention(self.original, a)}
        if not own:
            return {}
        neither, *either = (self._attending(own, *kinds) for kinds in ((0, 0), (1, 0), (0, 1)))
        found = {}
        for name, base in neither.items():
            from_padded, from_real = (~np.isclose(x[name], base, 1e-12, 0, True) for x in either)
            found[name] = np.zeros(base.shape, bool) if whole_positions else from_padded
            for entries in self.layouts(base.shape):
                if from_padded[entries].any() and not from_real[entries].any():
                    found[name] |= entries
        return found

    def _attending(self, own: dict, padded: int, real: int) -> dict[str, np.ndarray]:
        """The outputs if those two kinds of query attend at random (1) or to nothing (0)."""
        trace = self.original.trace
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
        return {name: to_numpy(x) for name, x in self.original.run(overrides).outputs.items()}


def _is_self_attention(original: Original, attention: Attention) -> bool:
    """Whether the queries and the keys come from one sequence, under a mask that is not fixed."""
    trace = original.trace
    contents = dict(zip(trace.inputs, original.contents, strict=True))
    mixed = {other.mix.outputs[0] for other in trace.attentions}

    def sources(value: int) -> set[Any]:
        read = trace.upstream([value], mixed)
        return read & mixed | {contents[value] for value in read & contents.keys()}

    queries, keys = attention.scores.inputs[-2:]
    *_, rows, columns = trace.shapes[attention.softmax.outputs[0]]
    # What no step made is an input, or comes out of torch.vmap, which a trace cannot follow.
    given = trace.upstream(attention.softmax.inputs[:1], {queries, keys}) - trace.maker.keys()
    is_fixed = given <= trace.weights.keys()
    return rows == columns and sources(queries) == sources(keys) and not is_fixed

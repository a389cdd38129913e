"""Find where each of PyTorch's numbers lies among the port's variables.

Equal values say so, whatever the layout. Where they leave a choice, as zeros and ones do, equal
gradients decide. A link joins only equal numbers, so a poor one can fail a port but never pass one.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, partial

import numpy as np

from flax_transformer.parity.porting.arrays import orders, reorder, samples
from flax_transformer.parity.porting.names import exchanged, namesakes

_equal = partial(np.allclose, rtol=1e-6, atol=0)


class Tensor:
    """A weight and its gradient. The port's also know their `start` in all its numbers."""

    def __init__(self, name: str, values: np.ndarray, gradient: np.ndarray | None, start: int = 0):
        self.name, self.values, self.start = name, values.real, start
        self.gradient = np.zeros(values.shape) if gradient is None else np.nan_to_num(gradient.real)
        self.span = np.array([self.values.min(), self.values.max()])
        self.is_constant = self.span[0] == self.span[1]
        self.trusts_name = False  # whether a namesake is its copy, where no numbers tell

    @cached_property
    def profile(self) -> np.ndarray:
        """Figures of the gradient that are the same in any layout."""
        return np.array([self.gradient.min(), self.gradient.max(), np.abs(self.gradient).mean()])

    def may_equal(self, other: "Tensor") -> bool:
        return self.values.size == other.values.size and _equal(self.span, other.span)


class Link:
    def __init__(self, theirs: Sequence[Tensor], mine: Sequence[Tensor]) -> None:
        # For each entry of a PyTorch tensor, its index in all the port's numbers, or -1.
        self.offsets = {t.name: np.full(t.values.shape, -1, np.int32) for t in theirs}
        # Entries that nothing tells apart yet, and for each the first of its group.
        self.tied = self.leaders = np.zeros(0, int)
        self._noise = 1e-7 * max((np.abs(t.profile).max() for t in theirs), default=0)
        pairs = self._whole_tensors(theirs, mine)
        reordered: set[int] = set()  # the lengths of axes that the port may keep in another order
        for tensor in sorted(theirs, key=lambda tensor: tensor.is_constant):
            copy = pairs.get(tensor)
            if copy is None or not self._place(tensor, copy, tensor.values.size in reordered):
                pairs.pop(tensor, None)
                reordered.update(() if tensor.is_constant else tensor.values.shape)
        taken = set(pairs.values())
        rest = [t for t in theirs if t not in pairs], [t for t in mine if t not in taken]
        if all(rest):
            self._single_entries(*rest)

    def _whole_tensors(self, theirs: Sequence[Tensor], mine: Sequence[Tensor]) -> dict:
        """The pairs of tensors that fit each other and no third one."""
        by_size = defaultdict(list)
        for tensor in mine:
            by_size[tensor.values.size].append(tensor)
        rivals = {t: [c for c in by_size[t.values.size] if t.may_equal(c)] for t in theirs}
        wanted = Counter(copy for copies in rivals.values() for copy in copies)
        for tensor, copies in rivals.items():
            if tensor.is_constant or len(copies) > 1 or any(wanted[c] > 1 for c in copies):
                limit = np.abs(tensor.profile).max() / 1e3
                alike = [c for c in copies if np.allclose(c.profile, tensor.profile, 0, limit)]
                rivals[tensor] = alike if 1e3 * limit > self._noise else []
        wanted = Counter(copy for copies in rivals.values() for copy in copies)
        pairs = {t: c[0] for t, c in rivals.items() if len(c) == 1 and wanted[c[0]] == 1}

        # A port that exchanges two new norms must not have that undone, if their names tell.
        named = namesakes(*({t.name: t.values.size for t in side} for side in (mine, theirs)))
        owners = {tensor.name: tensor for tensor in theirs}
        swapped = exchanged({copy.name: tensor.name for tensor, copy in pairs.items()}, named)
        for copy in (copy for copy in mine if copy.name in named):
            owner = owners[named[copy.name]]
            is_open = owner.trusts_name and owner not in pairs and copy not in pairs.values()
            if (is_open or copy.name in swapped) and owner.may_equal(copy):
                pairs[owner] = copy
        return pairs

    def _place(self, tensor: Tensor, copy: Tensor, may_be_shuffled: bool) -> bool:
        """Link two tensors whose axes lie in some order, if there is one that fits."""
        mine, theirs = copy.values, tensor.values
        fitting = [o for o in orders(mine, theirs) if _equal(*samples(mine, theirs, o))]
        scale = np.abs(tensor.profile).max() + self._noise or 1
        gaps = [np.subtract(*samples(copy.gradient, tensor.gradient, o)) for o in fitting]
        gaps = [round(np.abs(gap).max() / scale, 3) for gap in gaps]
        if not fitting or (tensor.is_constant and may_be_shuffled and min(gaps) > 0):
            return False
        order = fitting[int(np.argmin(gaps))]
        if not _equal(reorder(mine, theirs, order), theirs):
            return False
        entries = np.arange(mine.size, dtype=np.int32).reshape(mine.shape)
        self.offsets[tensor.name] = copy.start + reorder(entries, theirs, order)
        return True

    def _single_entries(self, theirs: Sequence[Tensor], mine: Sequence[Tensor]) -> None:
        """Link tensors that were fused, split, stacked or shuffled, by sorting both sides."""
        values = [joined([t.values for t in side]).astype(np.float32) for side in (theirs, mine)]
        gradients = [joined([t.gradient for t in side]) for side in (theirs, mine)]
        kinds, labels = np.unique(np.concatenate(values), return_inverse=True)
        groups = np.split(labels, [len(values[0])])  # equal values have one number
        count = partial(np.bincount, minlength=len(kinds))

        # If one side holds a value more often, the entries with the least effect stay unlinked.
        uneven = count(groups[0]) != count(groups[1])
        kept = [
            np.flatnonzero(~uneven[group] | (np.abs(gradient) > self._noise))
            for group, gradient in zip(groups, gradients, strict=True)
        ]
        shared = np.minimum(count(groups[0][kept[0]]), count(groups[1][kept[1]]))
        for side, (group, gradient) in enumerate(zip(groups, gradients, strict=True)):
            entries = kept[side][uneven[group[kept[side]]]]
            entries = entries[np.lexsort([-np.abs(gradient[entries]), group[entries]])]
            ranks = np.arange(len(entries)) - np.searchsorted(group[entries], group[entries])
            entries = entries[ranks < shared[group[entries]]]
            entries = np.append(np.flatnonzero(~uneven[group]), entries)
            # Sort by value and then by gradient. One key is much faster than two.
            fraction = gradient[entries] / (np.abs(gradient).max() or 1) / 3
            kept[side] = entries[np.argsort(group[entries] + fraction, kind="stable")]

        partners = joined([t.start + np.arange(t.values.size) for t in mine])[kept[1]]
        offsets = np.full(len(values[0]), -1, np.int32)
        offsets[kept[0]] = partners
        for tensor, part in zip(theirs, split(offsets, [t.values for t in theirs]), strict=True):
            self.offsets[tensor.name] = part

        ascending = gradients[0][kept[0]]
        blur = self._noise + 10 * np.abs(ascending - gradients[1][kept[1]]).max(initial=0)
        is_first = np.diff(groups[0][kept[0]], prepend=-1) != 0
        is_first |= np.diff(ascending, prepend=0) > blur
        leaders = partners[np.maximum.accumulate(np.arange(len(partners)) * is_first)]
        self.tied, self.leaders = partners[~is_first], leaders[~is_first]


def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """All the arrays' entries, end to end."""
    return np.concatenate([np.ravel(array) for array in arrays] or [np.zeros(0)])


def split(flat: np.ndarray, like: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The reverse of `joined`."""
    parts = np.split(flat, np.cumsum([array.size for array in like]))
    return [part.reshape(array.shape) for part, array in zip(parts, like, strict=False)]


def port_tensors(paths: list, arrays: Mapping[int, np.ndarray], changes: Mapping) -> list[Tensor]:
    """The port's variables at these positions, numbered as `joined` lays them out."""
    starts = np.cumsum([0, *(array.size for array in arrays.values())])
    rows = zip(arrays.items(), starts, strict=False)
    return [Tensor(paths[n], array, changes.get(n), int(start)) for (n, array), start in rows]

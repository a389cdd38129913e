"""The pairs that the user names, for tensors that cannot be paired unaided."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

import numpy as np

from flax_transformer.errors import InputError
from flax_transformer.parity.porting.tracing.names import is_under
from flax_transformer.parity.porting.tracing.original import Original
from flax_transformer.parity.porting.tracing.port import Port
from flax_transformer.parity.record import is_array, to_numpy


@dataclass
class Explicit:
    values: dict[int, Any] = field(default_factory=dict)  # by position among the port's variables
    pins: dict[str, set[str]] = field(default_factory=dict)  # the tensors that a path may take
    spent: set[str] = field(default_factory=set)  # PyTorch tensors that need no other place


class _Tensors(Mapping[str, np.ndarray]):
    """PyTorch's tensors as NumPy arrays. Reading one counts as using it."""

    def __init__(self, original: Original, names: Mapping[str, str], read: set[str]) -> None:
        self.tensors, self.names, self.read = original.tensors, names, read

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise _unknown(name, "the PyTorch module", self.names)
        self.read.add(self.names[name])
        return to_numpy(self.tensors[self.names[name]]).copy()

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def read_mapping(mapping: Mapping[str, Any], original: Original, port: Port) -> Explicit:
    first_name = {id(tensor): name for name, tensor in original.tensors.items()}
    every = dict(original.module.named_parameters(remove_duplicate=False))
    names = {name: first_name[id(t)] for name, t in (every | original.tensors).items()}
    explicit = Explicit()

    def in_torch(prefix: str) -> set[str]:
        return {first for name, first in names.items() if is_under(name, [prefix])}

    def in_flax(prefix: str) -> list[int]:
        return [
            leaf
            for leaf, (path, kind) in enumerate(zip(port.paths, port.kinds, strict=True))
            if is_under(path, [prefix, f"{kind}.{prefix}"])
        ]

    for key, source in mapping.items():
        if not isinstance(key, str):
            raise InputError(f"mapping has the key {key!r}; write a path as 'layer.kernel'")
        if isinstance(source, str) and not (in_flax(key) and in_torch(source)) and in_flax(source):
            key, source = source, key
        leaves = in_flax(key)
        if source is None and (leaves or in_torch(key)):
            explicit.spent |= in_torch(key)
            explicit.values |= {leaf: port.own_leaves[leaf] for leaf in leaves}
        elif not leaves:
            raise _unknown(key, "the Flax module", port.paths)
        elif isinstance(source, str):
            if not in_torch(source):
                raise _unknown(source, "the PyTorch module", names)
            explicit.pins |= {port.paths[leaf]: in_torch(source) for leaf in leaves}
        else:
            array = (
                source(_Tensors(original, names, explicit.spent)) if callable(source) else source
            )
            wanted = port.leaves[leaves[0]].shape
            if len(leaves) > 1:
                raise InputError(f"mapping: {key} holds {len(leaves)} variables; name one of them")
            if not is_array(array) or tuple(array.shape) != wanted:
                found = list(array.shape) if is_array(array) else f"a {type(array).__name__}"
                raise InputError(f"mapping: {key} needs an array {list(wanted)}, but got {found}")
            explicit.values[leaves[0]] = to_numpy(array)
    explicit.spent -= set().union(*explicit.pins.values())
    return explicit


def _unknown(name: str, side: str, known: Iterable[str]) -> InputError:
    closest = ", ".join(get_close_matches(name, list(known), cutoff=0))
    return InputError(f"mapping names {name!r}, which {side} lacks; the closest are: {closest}")

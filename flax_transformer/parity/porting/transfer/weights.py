"""Fill a Flax port with the weights of its PyTorch original."""

import math
import warnings
from collections import UserDict, defaultdict
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from flax_transformer.errors import InputError
from flax_transformer.parity.porting.names import exchanged, is_under, namesakes
from flax_transformer.parity.porting.tracing.original import Original, is_statistic
from flax_transformer.parity.porting.tracing.port import Port, is_function, open_ports
from flax_transformer.parity.porting.transfer.pairing import Pairing, claims
from flax_transformer.parity.porting.transfer.search import Search
from flax_transformer.parity.porting.transfer.uses import Slot, Source, find_slots, find_sources
from flax_transformer.parity.record import is_array, to_numpy

_LEARNED = ("params", "batch_stats")


def transfer_weights(
    torch_module: Any,
    flax_module: Any,
    /,
    *inputs: Any,
    mapping: Mapping[str, Any] | None = None,
    flax_inputs: tuple | None = None,
    torch_kwargs: Mapping[str, Any] | None = None,
    flax_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Variables for `flax_module` that hold the weights of `torch_module`. Neither is changed.

    Args:
        flax_module: a Linen or NNX module, or a function `apply(params, *inputs)`. A function's
            `params`, whose shapes are to be filled, come next and the inputs after them.
        inputs, kwargs, flax_inputs, torch_kwargs, flax_kwargs: as for `compare_modules`.
        mapping: for a Flax path, the name of a PyTorch tensor or layer, or an array, or a function
            from PyTorch's tensors to an array. A name from either side with None is left out.

    Returns:
        A dict for Linen's `apply`, a state for `nnx.update`, or a function's `params`.

    Raises:
        InputError: if a parameter or a batch statistic on either side finds no partner, or if
            the names of some tensors call for one pairing and their values for another.
    """
    params = None
    if is_function(flax_module):
        if len(inputs) + len(kwargs) < 2:
            usage = "transfer_weights(torch_module, apply, params, *inputs)"
            raise InputError(f"a function needs its parameters before the inputs: {usage}")
        params, inputs = inputs[0], inputs[1:]
    original = Original(torch_module, inputs, {**kwargs, **(torch_kwargs or {})})
    args = inputs if flax_inputs is None else flax_inputs
    attempts: list[_Transfer] = []
    for port in open_ports(original, flax_module, params, args, {**kwargs, **(flax_kwargs or {})}):
        attempts.append(_Transfer(original, port, mapping or {}, by_name=True))
        if attempts[-1].flaws != (0, 0) and attempts[-1].namesakes:
            attempts.append(_Transfer(original, port, mapping or {}, by_name=False))
        if attempts[-1].flaws == (0, 0):
            break
    best = min(attempts, key=lambda attempt: attempt.flaws)
    if best.unfilled or best.unused:
        raise InputError(_describe_leftovers(best.unfilled, best.unused))
    if disputed := best.disputed():
        raise InputError(
            "the names and the values disagree. The port comes closer to PyTorch's values with "
            f"{', '.join(disputed)}, so it probably mixes these up. Fix the port, or say which "
            "pairs are meant: mapping={'flax.path': 'torch.name'}"
        )
    for message in best.warnings():
        warnings.warn(message, stacklevel=2)
    return best.variables()


class _Transfer:
    """The transfer for one layout of the inputs, with tensors of one name paired or not."""

    def __init__(self, original: Original, port: Port, mapping: Mapping, by_name: bool) -> None:
        self.port = port
        explicit = _read_mapping(mapping, original, port)
        self.mapped, self.user_pins = set(explicit.values), explicit.pins
        self.leaves, wanted = list(port.leaves), []
        for leaf, (path, kind) in enumerate(zip(port.paths, port.kinds, strict=True)):
            if leaf in explicit.values:
                self.leaves[leaf] = jnp.array(explicit.values[leaf], port.leaves[leaf].dtype)
            elif kind in _LEARNED or path in explicit.pins:
                wanted.append(leaf)
            else:
                # A table or a mask that the port builds is its own work, and stays to be checked.
                own = self.leaves[leaf] = port.own_leaves[leaf]
                if jnp.issubdtype(own.dtype, jnp.floating) and own.size and np.ptp(own) == 0:
                    wanted.append(leaf)
        self.slots = find_slots(port, wanted)
        sources = find_sources(original, skip=explicit.spent)
        pinned = set().union(*explicit.pins.values())
        self.namesakes = namesakes(
            {s.path: math.prod(s.shape) for s in self.slots if s.path not in explicit.pins},
            {s.name: s.stored.size for s in sources if s.name not in pinned},
        )
        pins = explicit.pins | {path: {name} for path, name in self.namesakes.items() if by_name}
        self.pairing = Pairing(self.slots, sources, pins, {})
        self.flaws = (len(self.unfilled) + len(self.unused), 0)
        if self.flaws == (0, 0):
            self.search = Search(original, port, self.leaves, self.pairing)
            self.pairing = self.search.pairing
            self.flaws = (len(self.unfilled) + len(self.unused), self.search.misses)

    def disputed(self) -> list[str]:
        """The pairs that go against what the names on both sides say."""
        picks = {s: pick for s, pick in self.pairing.picks.items() if s.path not in self.user_pins}
        chosen = {slot.path: pick.names[0] for slot, pick in picks.items()}
        paths = exchanged(chosen, self.namesakes)
        for slot, pick in picks.items():
            # The parts of a fused layer that has one name on both sides must keep their order.
            is_shuffled = len(pick.parts) > 1 and slot.path in self.namesakes
            pairs = [{mine, theirs} for mine, theirs in claims(slot, pick) if mine != theirs]
            if is_shuffled or any(pair <= set("qkv") or pair <= set("gu") for pair in pairs):
                paths.append(slot.path)
        return [f"{path} from {chosen[path]}" for path in dict.fromkeys(paths)]

    @property
    def unfilled(self) -> list[Slot]:
        empty = [slot for slot in self.slots if slot not in self.pairing.picks]
        return [slot for slot in empty if slot.kind in _LEARNED or slot.path in self.pairing.pins]

    @property
    def unused(self) -> list[Source]:
        return [source for source in self.pairing.unused() if _is_learned(source)]

    def variables(self) -> Any:
        leaves, graph = list(self.leaves), self.port.graph
        layers = defaultdict(list)
        for slot in self.pairing.picks:
            # The copy keeps JAX from sharing memory with PyTorch.
            array = jnp.asarray(np.array(self.search.run[slot.value], leaves[slot.leaf].dtype))
            if slot.value in graph.maker:
                layers[slot.leaf].append((graph.maker[slot.value].params["step"], array))
            else:
                leaves[slot.leaf] = array
        for leaf, steps in layers.items():
            leaves[leaf] = jnp.stack([array for _, array in sorted(steps, key=lambda s: s[0])])
        return self.port.variables(leaves)

    def warnings(self) -> list[str]:
        port, picks = self.port, self.pairing.picks
        filled = self.mapped | {slot.leaf for slot in picks}
        pairs = {slot: f"{slot.path} = {' + '.join(pick.names)}" for slot, pick in picks.items()}
        unused = [source.name for source in self.pairing.unused()]
        kept = [p for n, p in enumerate(port.paths) if n not in filled and port.kinds[n] != "rngs"]
        idle = [pairs[s] for s in picks if s.role == "idle" and s.path not in self.pairing.pins]
        guessed = [pairs[slot] for slot in picks if slot in self.search.guessed]
        lists = {
            "these PyTorch tables or buffers were not copied, so the port must make them": unused,
            "these Flax variables keep the values that the port gave them": kept,
            "these inputs do not reach these variables, so they were paired by shape alone": idle,
            "no pairing of these gives PyTorch's values, so the likeliest was taken; "
            "compare_modules finds the fault; repeat the transfer after the fix": guessed,
        }
        return [f"{text}: {', '.join(names)}" for text, names in lists.items() if names]


def _is_learned(source: Source) -> bool:
    """False for a buffer or a frozen table, such as sinusoids, which the port may compute."""
    is_table = source.frozen and source.stored.ndim > 1 and source.role != "product"
    return (source.trainable and not is_table) or is_statistic(source.name)


def _describe_leftovers(unfilled: list[Slot], unused: list[Source]) -> str:
    lines = ["the two modules do not hold the same tensors."]
    lines += [f"  nothing in PyTorch fills {slot.path} {list(slot.shape)}" for slot in unfilled]
    for source in unused:
        remark = " (which these inputs do not reach)" if source.role == "idle" else ""
        lines.append(f"  nothing in Flax takes {source.name} {list(source.stored.shape)}{remark}")
    lines.append(
        "Check the port's sizes and its use_bias settings. If they are right, name the pairs: "
        "mapping={'flax.path': 'torch.name'}, with None for a tensor to leave out."
    )
    return "\n".join(dict.fromkeys(lines))


class _Explicit(NamedTuple):
    """What the user's `mapping` says."""

    values: dict[int, Any]  # by position among the port's variables
    pins: dict[str, set[str]]  # the tensors that a path may take
    spent: set[str]  # PyTorch tensors that need no other place


class _Tensors(UserDict[str, Any]):
    """PyTorch's tensors as NumPy arrays. Reading one counts as using it."""

    def __init__(self, original: Original, names: Mapping[str, str], read: set[str]) -> None:
        self.data, self.tensors, self.read = dict(names), original.tensors, read

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.data:
            raise _unknown(name, "the PyTorch module", self.data)
        self.read.add(self.data[name])
        return to_numpy(self.tensors[self.data[name]]).copy()


def _read_mapping(mapping: Mapping[str, Any], original: Original, port: Port) -> _Explicit:
    first_name = {id(tensor): name for name, tensor in original.tensors.items()}
    every = dict(original.module.named_parameters(remove_duplicate=False))
    names = {name: first_name[id(t)] for name, t in (every | original.tensors).items()}
    explicit = _Explicit({}, {}, set())
    tensors = _Tensors(original, names, explicit.spent)

    def in_torch(prefix: str) -> set[str]:
        return {first for name, first in names.items() if is_under(name, [prefix])}

    def in_flax(prefix: str) -> list[int]:
        named = enumerate(port.paths)
        return [n for n, path in named if is_under(path, [prefix, f"{port.kinds[n]}.{prefix}"])]

    for key, source in mapping.items():
        if not isinstance(key, str):
            raise InputError(f"mapping has the key {key!r}; write a path as 'layer.kernel'")
        if isinstance(source, str) and not (in_flax(key) and in_torch(source)) and in_flax(source):
            key, source = source, key
        leaves = in_flax(key)
        if source is None and (leaves or in_torch(key)):
            explicit.spent.update(in_torch(key))
            explicit.values.update({leaf: port.own_leaves[leaf] for leaf in leaves})
        elif not leaves:
            raise _unknown(key, "the Flax module", port.paths)
        elif isinstance(source, str):
            if not in_torch(source):
                raise _unknown(source, "the PyTorch module", names)
            explicit.pins.update({port.paths[leaf]: in_torch(source) for leaf in leaves})
        else:
            array = source(tensors) if callable(source) else source
            wanted = port.leaves[leaves[0]].shape
            if len(leaves) > 1:
                raise InputError(f"mapping: {key} holds {len(leaves)} variables; name one of them")
            if not is_array(array) or tuple(array.shape) != wanted:
                found = list(array.shape) if is_array(array) else f"a {type(array).__name__}"
                raise InputError(f"mapping: {key} needs an array {list(wanted)}, but got {found}")
            explicit.values[leaves[0]] = to_numpy(array)
    explicit.spent.difference_update(*explicit.pins.values())
    return explicit


def _unknown(name: str, side: str, known: Iterable[str]) -> InputError:
    closest = ", ".join(get_close_matches(name, list(known), cutoff=0))
    return InputError(f"mapping names {name!r}, which {side} lacks; the closest are: {closest}")

"""Record each function that a PyTorch module calls, and run it in one chosen precision."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from flax_transformer.parity.porting.tracing.dataflow import Dataflow, Operation
from flax_transformer.parity.record import arrays_in, to_numpy

CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
LINEAR = {"linear", "addmm", "matmul", "mm"}
_SHAPE_FROM_SECOND = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]))

# For a step's `site`, a function to call instead. It gets the step's function, then its arguments.
Overrides = Mapping[tuple[int, str], Callable[..., Any]]


@dataclass(eq=False)
class Step(Operation):
    args: tuple
    kwargs: dict[str, Any]
    data: np.ndarray | None  # what a linear layer or a convolution was applied to
    line: str  # where the module's own code asks for this operation

    @property
    def site(self) -> tuple[int, str]:
        return self.index, self.name

    @property
    def number(self) -> float | None:
        """The second operand, if it is a single number."""
        operand = self.argument(1, "other")
        if isinstance(operand, torch.Tensor) and operand.numel() == 1:
            return float(operand.detach().real)
        return float(operand) if isinstance(operand, int | float) else None

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


class Attention(NamedTuple):
    scores: Step  # the product of the queries and the keys
    softmax: Step
    mix: Step  # the product of the weights and the values


class Dropout(NamedTuple):
    """A request for a random mask."""

    number: int  # how many came before it
    shape: tuple[int, ...]
    rate: float
    data: np.ndarray  # what is to be dropped


Draw = Callable[[Dropout], np.ndarray] | None  # gives the masks, in training


class Trace(Dataflow[Step], TorchFunctionMode):
    """One run of the PyTorch module. It computes in `dtype`, but is told that it uses `shown`."""

    products = frozenset(LINEAR | CONVOLUTIONS | {"einsum", "bmm", "baddbmm", "tensordot"})

    def __init__(self, overrides: Overrides, dtype: torch.dtype, shown: torch.dtype, draw: Draw):
        Dataflow.__init__(self)
        TorchFunctionMode.__init__(self)
        self.overrides, self.dtype, self.shown, self.draw = overrides, dtype, shown, draw
        self.tensors: dict[int, torch.Tensor] = {}  # kept alive, so that no id is used twice
        self.numbers: dict[int, int] = {}
        self.weights: dict[int, str] = {}
        self.inputs: list[int] = []
        self.leaves: dict[str | int, torch.Tensor] = {}  # weights by name, and inputs by position
        self.outputs: dict[str, torch.Tensor] = {}
        self.output_fields: dict[str, str] = {}  # the names of a named tuple's positions
        self.dropouts: list[str] = []  # for each dropout, the first submodule to finish after it
        self.idle_dropouts: list[tuple[str, int]] = []  # each dropout layer that is off; its input

    def __getitem__(self, value: int) -> np.ndarray:
        return to_numpy(self.tensors[value])

    def value(self, tensor: torch.Tensor, changed: bool = False) -> int:
        if changed or id(tensor) not in self.numbers:
            self.numbers[id(tensor)] = number = self.new_value(tensor.shape)
            self.tensors[number] = tensor
        return self.numbers[id(tensor)]

    def cast(self, item: Any) -> Any:
        """The item with each floating-point tensor or type in it changed to this run's type."""
        if type(item) in (tuple, list):
            return type(item)(map(self.cast, item))
        if isinstance(item, torch.dtype) and item.is_floating_point:
            return self.dtype
        if isinstance(item, torch.Tensor):
            other = self.dtype.to_complex() if item.is_complex() else item.dtype
            return item.to("cpu", self.dtype if item.is_floating_point() else other)
        return item

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self.cast(args), {key: self.cast(x) for key, x in (kwargs or {}).items()}
        # A model from torch.export calls operators with names such as `linear.default`.
        spelled = getattr(func, "__name__", "").partition(".")[0]
        if spelled in _COMPOSITES:
            with self:
                return _COMPOSITES[spelled](*args, **kwargs)
        if spelled in ("float", "half", "bfloat16", "double"):
            func, args = torch.Tensor.to, (args[0], self.dtype)
        elif spelled == "rms_norm" and len(args) < 4 and kwargs.get("eps") is None:
            kwargs["eps"] = torch.finfo(self.shown).eps
        elif self.draw and spelled.startswith(("dropout", "bernoulli")):
            return self._drop(spelled, *args, **kwargs)
        result = self._record(spelled, func, args, kwargs)
        # The module may ask for a tensor's type in order to take an epsilon from it.
        return self.shown if result is self.dtype else result

    def _drop(self, name: str, x: Any, p: Any = None, training: bool = True, **_: Any) -> Any:
        """Dropout, or a Bernoulli draw, with a mask that `draw` supplies."""
        is_draw = name.startswith("bernoulli")
        rate = 1 - float(x.mean() if p is None else p) if is_draw else p
        if not is_draw and not (training and 0 < rate < 1):
            return x * 0 if training and rate else x
        shape = tuple(x.shape)
        if name.endswith(("1d", "2d", "3d")):  # these drop whole channels
            kept = 1 if name == "dropout1d" and x.ndim == 2 else 2
            shape = shape[:kept] + (1,) * (x.ndim - kept)
        assert self.draw
        request = Dropout(len(self.dropouts), shape, rate, to_numpy(x))
        mask = torch.tensor(self.draw(request), dtype=self.dtype)
        self.dropouts.append("")
        with self:
            if is_draw:
                return x.copy_(mask) if name.endswith("_") else mask
            return x * (mask / (1 - rate))

    def _record(self, spelled: str, func: Callable, args: tuple, kwargs: dict) -> Any:
        name, index = spelled.strip("_"), len(self.ops)
        operands = _tensors((args, kwargs))
        if name in _SHAPE_FROM_SECOND:
            operands = operands[:1]
        elif name.endswith("_like") or name.startswith("new_"):
            operands = []
        inputs = tuple(map(self.value, operands))
        data = None
        if name in LINEAR | CONVOLUTIONS:
            data = to_numpy(operands[1 if name == "addmm" else 0]).copy()
        in_place = spelled == f"{name}_" or spelled.startswith(("__i", "__set"))
        in_place = in_place or kwargs.get("inplace", False)
        if in_place and operands and inputs[0] not in self.weights:
            self.tensors[inputs[0]] = operands[0].detach().clone()

        override = self.overrides.get((index, name))
        result = self.cast(override(func, *args, **kwargs) if override else func(*args, **kwargs))
        results = _tensors(args[0] if name == "setitem" else result)
        # `weight.to(dtype)` and the like may hand back the very tensor, which is then no new value.
        is_same = results and operands and results[0] is operands[0] and not (in_place or override)
        if results and not is_same:
            outputs = tuple(self.value(tensor, changed=True) for tensor in results)
            self.add(Step(index, name, inputs, outputs, args, kwargs, data, _line()))
        return result

    @cached_property
    def attentions(self) -> list[Attention]:
        """Each softmax that lies between a product of two activations and another product."""
        products = {op.outputs[0]: op for op in self.ops if op.name in self.products}
        found = []
        for softmax in (op for op in self.ops if op.name == "softmax"):
            size = self.tensors[softmax.outputs[0]].numel()
            read = self.upstream(softmax.inputs, products) & products.keys()
            before = [value for value in read if self.tensors[value].numel() == size]
            fed = self.descendants(softmax.outputs)
            mix = next((op for op in products.values() if fed.intersection(op.inputs)), None)
            if before and mix and len(self.shapes[products[max(before)].inputs[-1]]) > 2:
                found.append(Attention(products[max(before)], softmax, mix))
        return found


def replacing(steps: Sequence[Step], arrays: Mapping[int, Any]) -> Overrides:
    """Overrides by which these steps read these arrays in place of these values."""

    def override(step: Step) -> Callable:
        def call(func: Callable, *args: Any, **kwargs: Any) -> Any:
            given = (arrays.get(value) for value in step.inputs)

            def swap(tensor: torch.Tensor) -> torch.Tensor:
                array = next(given, None)
                return tensor if array is None else torch.tensor(np.array(array)).to(tensor)

            args, kwargs = tree_map_only(torch.Tensor, swap, (args, kwargs))
            return func(*args, **kwargs)

        return call

    return {step.site: override(step) for step in steps}


def _line() -> str:
    frame: Any = sys._getframe()
    while frame.f_code.co_filename.startswith(_LIBRARIES):
        if frame.f_code.co_name in ("forward", "run"):
            break
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def _tensors(value: Any) -> list[torch.Tensor]:
    return [array for array in arrays_in(value) if isinstance(array, torch.Tensor)]


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = query @ key.transpose(-2, -1)
    scores = scores * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:]).tril() == 0, -math.inf)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -math.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    blind = scores.isneginf().all(-1, keepdim=True)  # a query that sees no key gives zeros
    weights = scores.clamp(min=torch.finfo(scores.dtype).min).softmax(-1).masked_fill(blind, 0)
    return functional.dropout(weights, dropout_p) @ value


def _lstm_cell(x: Any, state: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
    h, c = state
    i, f, g, o = (functional.linear(x, w_ih, b_ih) + functional.linear(h, w_hh, b_hh)).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru_cell(x: Any, h: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Tensor:
    xr, xz, xn = functional.linear(x, w_ih, b_ih).chunk(3, -1)
    hr, hz, hn = functional.linear(h, w_hh, b_hh).chunk(3, -1)
    reset, update = (xr + hr).sigmoid(), (xz + hz).sigmoid()
    return (1 - update) * (xn + reset * hn).tanh() + update * h


def _recurrent(is_lstm: bool, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """The layers of nn.LSTM or nn.GRU. In a packed sequence, later steps have fewer rows."""
    is_packed = not isinstance(arguments[2], bool)
    if is_packed:
        rows, start, weights, _, layers, dropout, training, both_ways = arguments
        steps = x.split(rows.tolist())
    else:
        start, weights, _, layers, dropout, training, both_ways, batch_first = arguments
        steps = x.unbind(int(batch_first))
    ways, last = 1 + both_ways, []
    count = len(weights) // (layers * ways)
    for layer in range(layers):
        outputs: list[list[Tensor]] = [[] for _ in steps]
        for way in range(ways):
            n = layer * ways + way
            own = list(weights[n * count : (n + 1) * count])
            projection = own.pop() if count % 2 else None
            state = [part[n] for part in (start if is_lstm else [start])]
            for t in range(len(steps))[:: -1 if way else 1]:
                old = [part[: len(steps[t])] for part in state]
                if is_lstm:
                    h, c = _lstm_cell(steps[t], old, *own)
                    new = [h if projection is None else functional.linear(h, projection), c]
                else:
                    new = [_gru_cell(steps[t], old[0], *own)]
                state = [torch.cat([a, b[len(a) :]]) for a, b in zip(new, state, strict=True)]
                outputs[t].append(new[0])
            last.append(state)
        steps = tuple(torch.cat(parts, -1) for parts in outputs)
        joined = torch.cat(steps) if is_packed else torch.stack(steps, int(batch_first))
        if training and dropout and layer < layers - 1:
            steps = functional.dropout(torch.cat(steps), dropout).split([len(s) for s in steps])
    return joined, *(torch.stack(parts) for parts in zip(*last, strict=True))


# This function is written in Python, but reports itself to a trace as one call. The copy does not.
_MULTI_HEAD = functional.multi_head_attention_forward

# PyTorch's fused functions, written out so that a trace shows every value inside them.
_COMPOSITES: dict[str, Callable] = {
    "multi_head_attention_forward": FunctionType(
        _MULTI_HEAD.__code__,
        {**_MULTI_HEAD.__globals__, "has_torch_function": lambda _: False},
        argdefs=_MULTI_HEAD.__defaults__,
    ),
    "scaled_dot_product_attention": _attention,
    "lstm": partial(_recurrent, True),
    "gru": partial(_recurrent, False),
    "lstm_cell": _lstm_cell,
    "gru_cell": _gru_cell,
}

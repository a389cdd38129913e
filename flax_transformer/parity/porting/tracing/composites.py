"""PyTorch's fused functions, written out so that a trace shows every value inside them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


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


def _lstm_cell(
    x: Tensor, state: Sequence[Tensor], w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None
) -> tuple[Tensor, Tensor]:
    h, c = state
    i, f, g, o = (functional.linear(x, w_ih, b_ih) + functional.linear(h, w_hh, b_hh)).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _gru_cell(
    x: Tensor, h: Tensor, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None
) -> Tensor:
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

COMPOSITES: dict[str, Callable] = {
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

"""Attention weights: one head large, every head in a grid, and the page that holds both."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float

from flax_transformer.errors import InputError
from flax_transformer.plots import style
from flax_transformer.plots.page import Block, asset, heading, table, tag, write_page
from flax_transformer.plots.style import WEIGHTS, View, label_axis, text_width, with_selector
from flax_transformer.plots.tokens import merge, readable

Tokens = Sequence[bytes]
Weights = Mapping[str, Float[np.ndarray, "layers heads queries keys"]]

TITLES = {
    "cross": "Cross-attention",
    "encoder": "Encoder self-attention",
    "decoder": "Decoder self-attention",
}
SIDES = {  # what the rows are, and the columns
    "cross": ("Target token being written", "source token"),
    "encoder": ("Source token", "source token"),
    "decoder": ("Target token read", "target token so far"),
}
MEANINGS = {
    "cross": "Where the decoder looks in the source as it writes each target token.",
    "encoder": "Each source token gathers context from the whole source.",
    "decoder": "Each target token sees itself and those before it, so the upper right stays empty.",
}
MIN_CELL = 16  # pixels; the labels of narrower cells would touch


class Maps(NamedTuple):
    """One kind of attention, ready to draw. Head 0 is the mean over the real heads."""

    rows: list[str]
    columns: list[str]
    weights: Float[np.ndarray, "layers heads rows columns"]


def attention_figure(
    source: Tokens, target_inputs: Tokens, target_outputs: Tokens, weights: Weights
) -> go.Figure:
    """One attention map, with selectors for its kind, layer and head.

    The tokens are raw bytes, without padding: the source, what the decoder read, and what it
    wrote. `weights` holds "encoder", "decoder" and "cross", each [layers, heads, queries, keys].
    """
    maps = _prepare(source, target_inputs, target_outputs, weights)
    longest = max(len(each.columns) for each in maps.values())
    cell = int(np.clip(800 / longest, MIN_CELL + 2, 36))
    widest = max(text_width(text) for each in maps.values() for text in each.rows + each.columns)
    margin = int(widest) + 36  # for the labels and the axis's title

    def layout_for(kind: str) -> dict[str, Any]:
        rows, columns, _ = maps[kind]
        query, key = SIDES[kind]
        fixed = {"automargin": False, "fixedrange": True}
        x = label_axis(columns) | fixed | {"side": "top", "tickangle": -90}
        x |= {"title": {"text": f"… attends to {key}"}, "domain": [0, len(columns) / longest]}
        y = label_axis(rows, reverse=True) | fixed | {"title": {"text": f"{query} …"}}
        return {"xaxis": x, "yaxis": y, "height": margin + max(len(rows) * cell, 220) + 50}

    # Plotly's selectors cannot read one another. So each head is a trace: one selector swaps the
    # numbers in all of them, and the other chooses which is visible.
    layers = {
        _view_name(kind, layer): ({"z": list(map(_packed, heads))}, layout_for(kind))
        for kind, each in maps.items()
        for layer, heads in enumerate(each.weights, 1)
    }
    shown = maps["cross"].weights[-1]
    names = ["Mean of heads", *(f"Head {head}" for head in range(1, len(shown)))]
    heads: dict[str, View] = {it: ({"visible": [it == name for name in names]}, {}) for it in names}

    hover = "<b>%{y}</b> attends to <b>%{x}</b><br>weight %{z:.3f}<extra></extra>"
    cells = {"coloraxis": "coloraxis", "xgap": 1, "ygap": 1, "hovertemplate": hover}
    bar = {"orientation": "h", "thickness": 10, "outlinewidth": 0, "y": 0, "yanchor": "top"}
    bar |= {"tickvals": [0, 0.5, 1], "ticktext": ["0", "weight 0.5", "1"]}
    figure = style.new_figure(
        [go.Heatmap(name=name, **cells) for name in names],
        width=margin + max(longest * cell, 280),
        meta={"min_width": margin + longest * MIN_CELL},
        margin={"l": margin, "r": 8, "t": margin, "b": 50},
        coloraxis={"colorscale": WEIGHTS, "cmin": 0, "cmax": 1, "colorbar": bar},
    )
    with_selector(figure, "Map", layers, len(maps["cross"].weights) - 1, above=margin + 40)
    figure.plotly_restyle({"z": list(shown)})  # as arrays, which a reader can take out again
    return with_selector(figure, "Head", heads, above=margin)


def attention_grid_figure(
    source: Tokens,
    target_inputs: Tokens,
    target_outputs: Tokens,
    weights: Weights,
    kind: str = "cross",
) -> go.Figure:
    """Every layer and head of one `kind`, small. It takes what `attention_figure` takes."""
    if kind not in TITLES:
        raise InputError(f"there is no attention {kind!r}; choose from: {', '.join(TITLES)}")
    rows, columns, maps = _prepare(source, target_inputs, target_outputs, weights)[kind]
    layers, heads = maps.shape[:2]
    tile_size = min(940 / heads, 110)
    # All tiles share one pair of axes, which draws far faster than a subplot for each.
    dx, dy = 0.9 / len(columns), 0.9 / len(rows)
    traces = [
        go.Heatmap(
            z=(100 * maps[layer, head]).round().astype(np.uint8),
            x0=head - 0.45 + dx / 2,
            y0=layer - 0.45 + dy / 2,
            dx=dx,
            dy=dy,
            coloraxis="coloraxis",
            meta={"layer": _view_name(kind, layer + 1), "head": head},
            hovertemplate="weight %{z}%<extra></extra>",
        )
        for layer, head in np.ndindex(layers, heads)
    ]
    x = label_axis(["Mean", *map(str, range(1, heads))])
    y = label_axis([str(layer + 1) for layer in range(layers)], reverse=True)
    return style.new_figure(
        traces,
        width=round(50 + heads * tile_size),
        height=round(60 + layers * 0.8 * tile_size),
        margin={"l": 44, "r": 4, "t": 50, "b": 10},
        xaxis=x | {"title": "Head", "side": "top"},
        yaxis=y | {"title": "Layer"},
        coloraxis={"colorscale": WEIGHTS, "cmin": 0, "cmax": 100, "showscale": False},
    )


def attention_page(
    maps: tuple[Tokens, Tokens, Tokens, Weights], path: str | Path, given_target: bool = False
) -> Path:
    """`maps` holds the four arguments of `attention_figure`."""
    source, _, target_outputs, _ = maps
    sentences = [
        ("Source", _sentence(source)),
        ("Given target" if given_target else "Translation", _sentence(target_outputs)),
    ]
    blocks: list[Block] = [
        table((), sentences, "sentences"),
        "A row shows how one token shares out its attention, so it sums to 1. "
        "Point at a cell for its weight. Choose a small map below to open it here.",
        attention_figure(*maps),
    ]
    for kind, title in TITLES.items():
        blocks += [heading(title), MEANINGS[kind], attention_grid_figure(*maps, kind=kind)]
    return write_page(path, "Attention", [*blocks, tag("script", asset("attention.js"))])


def _view_name(kind: str, layer: int) -> str:
    return f"{TITLES[kind]}, layer {layer}"


def _prepare(
    source: Tokens, target_inputs: Tokens, target_outputs: Tokens, weights: Weights
) -> dict[str, Maps]:
    sides = {
        "cross": (target_outputs, source),
        "encoder": (source, source),
        "decoder": (target_inputs, target_inputs),
    }
    maps = {}
    for kind, (queries, keys) in sides.items():
        raw = np.asarray(weights.get(kind, ()), np.float32)
        if raw.shape[2:] != (len(queries), len(keys)) or not raw.size:
            raise InputError(
                f"weights[{kind!r}] has shape {raw.shape}; for these tokens it must be "
                f"(layers, heads, {len(queries)}, {len(keys)}), without padding"
            )
        rows, columns = readable(queries), readable(keys)
        heads = merge(raw, rows, columns)
        with_mean = np.concatenate([heads.mean(1, keepdims=True), heads], axis=1)
        maps[kind] = Maps(rows.texts, columns.texts, with_mean.astype(np.float32))
    return maps


def _packed(matrix: Float[np.ndarray, "rows columns"]) -> dict[str, str]:
    """Plotly's binary form of an array. It packs those in traces itself, but not in selectors."""
    data = base64.b64encode(matrix.astype("<f4").tobytes()).decode()
    return {"dtype": "f4", "bdata": data, "shape": f"{matrix.shape[0]}, {matrix.shape[1]}"}


def _sentence(tokens: Tokens) -> str:
    """The text, without the marks that open and close it."""
    tokens = tokens[:-1] if tokens[-1] == b"</s>" else tokens
    tokens = tokens[1:] if tokens and tokens[0] == b"<s>" else tokens
    return b"".join(tokens).decode(errors="ignore").strip()

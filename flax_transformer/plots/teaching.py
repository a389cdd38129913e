"""Figures for three ideas: position vectors, attention masks and learning-rate schedules."""

from collections.abc import Mapping, Sequence

import numpy as np
import plotly.graph_objects as go
from numpy.typing import ArrayLike

from flax_transformer.errors import InputError
from flax_transformer.plots.style import BLUE, RULE, SIGNED, label_axis, literal, new_figure, panels


def positions_figure(table: ArrayLike) -> go.Figure:
    """A table of position vectors, [positions, width], and four of its columns as waves."""
    values = _array(table, 2, "the table of positions")
    width = values.shape[1]
    grid = go.Heatmap(
        z=values.T.astype(np.float32),
        colorscale=SIGNED,
        zmid=0,
        colorbar={"thickness": 12, "outlinewidth": 0, "len": 0.6, "y": 1, "yanchor": "top"},
        hovertemplate="position %{x}, feature %{y}: %{z:.3f}<extra></extra>",
    )
    features = sorted({min(2 * (width // part), width - 1) for part in (16, 8, 6, 4)})
    waves = [
        go.Scatter(y=values[:, feature], name=f"feature {feature}", yaxis="y2", mode="lines")
        for feature in features
    ]
    return new_figure(
        [grid, *waves],
        title="Each position has its own pattern of fast and slow waves",
        height=540,
        xaxis={"title": "Position in the sentence", "anchor": "y2"},
        yaxis={"title": "Feature", "domain": [0.4, 1], "autorange": "reversed"},
        yaxis2={"title": "Value", "domain": [0, 0.33]},
        legend={"orientation": "v", "x": 1.02, "y": 0.33, "yanchor": "top"},
    )


def masks_figure(
    masks: Mapping[str, ArrayLike], labels: Mapping[str, Sequence[str]] | None = None
) -> go.Figure:
    """Named masks side by side, each [queries, keys] and True where the query may see the key.

    `labels` gives the tokens of a square mask, under the mask's name.
    """
    traces, axes = [], []
    for number, (name, mask) in enumerate(masks.items(), 1):
        visible = _array(mask, 2, f"the mask {name!r}") != 0
        tokens = (labels or {}).get(name)
        if tokens is not None and visible.shape != (len(tokens), len(tokens)):
            raise InputError(f"the mask {name!r} is {visible.shape} but has {len(tokens)} labels")
        rows, columns = (tokens or [str(i) for i in range(n)] for n in visible.shape)
        cells = go.Heatmap(z=visible.astype(np.uint8), coloraxis="coloraxis", xgap=2, ygap=2)
        cells.text = np.where(visible, "sees", "does not see").tolist()
        cells.hovertemplate = "<b>%{y}</b> %{text} <b>%{x}</b><extra></extra>"
        traces.append(cells.update(xaxis=f"x{number}", yaxis=f"y{number}"))
        x = {"title": "Key", "tickangle": -45 if tokens else 0, "constraintoward": "left"}
        y = {"scaleanchor": f"x{number}", "constraintoward": "top"}
        square = {"constrain": "domain"}
        axes.append((label_axis(columns) | x | square, label_axis(rows, reverse=True) | y | square))
    return new_figure(
        traces,
        title="A query sees the blue keys; the grey ones get no weight",
        height=420,
        margin={"t": 90},
        coloraxis={"colorscale": [RULE, BLUE], "cmin": 0, "cmax": 1, "showscale": False},
        **panels([f"<b>{literal(name)}</b>" for name in masks], axes, len(masks) or 1, xgap=0.3),
    ).update_layout(yaxis_title="Query")


def schedule_figure(schedules: Mapping[str, ArrayLike]) -> go.Figure:
    """Named learning-rate schedules, each with one rate for each step."""
    traces = [
        go.Scatter(y=_array(rates, 1, f"the schedule {name!r}"), name=literal(name), mode="lines")
        for name, rates in schedules.items()
    ]
    return new_figure(
        traces,
        height=360,
        showlegend=True,
        hovermode="x unified",
        xaxis={"title": "Step"},
        yaxis={"title": "Learning rate", "exponentformat": "none", "rangemode": "tozero"},
    )


def _array(values: ArrayLike, axes: int, what: str) -> np.ndarray:
    array = np.asarray(values, dtype=float)
    if array.ndim != axes or not array.size:
        wanted = "a matrix" if axes == 2 else "a list of numbers"
        raise InputError(f"{what} has shape {array.shape}; give {wanted}, with no batch axis")
    return array

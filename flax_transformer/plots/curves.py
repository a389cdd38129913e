"""The curves of one or more training runs: loss, BLEU, learning rate and speed."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float, Int

from flax_transformer.plots import style
from flax_transformer.plots.style import COLOURS, literal

Rows = Sequence[Mapping[str, Any]]
Series = Float[np.ndarray, " rows"]

MAX_POINTS = 500
SPEED_WINDOWS = 60  # single steps are too noisy to time
X_AXES = {"Steps": ("step", 1), "Minutes": ("seconds", 60), "Tokens": ("tokens", 1)}
TITLES = (
    "<b>Loss</b> (rings: validation)",
    "<b>BLEU</b> on validation pairs",
    "<b>Learning rate</b>",
    "<b>Speed</b> in tokens a second",
)


def training_figure(runs: Mapping[str, Rows]) -> go.Figure:
    """Overlay the runs, each given by its name and the rows of its `metrics.jsonl`.

    A long run's training loss is averaged over windows of steps.
    """
    traces, points = [], []
    for group, ((name, rows), colour) in enumerate(zip(runs.items(), cycle(COLOURS))):
        ring = {"color": "white", "size": 8, "line": {"color": colour, "width": 2}}
        for number, (panel, what, at, values, mode) in enumerate(_curves(rows)):
            points.append([rows[i] for i in at])
            curve = go.Scatter(
                y=values.tolist(),
                xaxis=f"x{panel}",
                yaxis=f"y{panel}",
                name=literal(name),
                legendgroup=str(group),
                showlegend=number == 0,
                cliponaxis=False,
                mode=mode if len(at) > 1 else "markers",
                line={"color": colour, "width": 1.5},
                marker=ring,
                hovertemplate=f"{what}: %{{y:,.4~r}} at %{{x}}<extra>{literal(name)}</extra>",
            )
            traces.append(curve)

    views = {}
    for title, (key, unit) in X_AXES.items():
        changes: dict[str, Any] = {}
        for axis in ("xaxis", "xaxis2", "xaxis3", "xaxis4"):
            changes |= {f"{axis}.title.text": title, f"{axis}.autorange": True}
        views[title] = {"x": [(column(it, key) / unit).round(4).tolist() for it in points]}, changes
    from_zero = {"rangemode": "tozero", "exponentformat": "none"}
    layout = style.panels(TITLES, [({}, from_zero)] * 4, columns=2, xgap=0.15, ygap=0.3)
    layout |= {"height": 700, "showlegend": len(runs) > 1, "legend": {"yref": "container", "y": 0}}
    return style.with_selector(style.new_figure(traces, **layout), "Plot against", views)


def column(rows: Rows, key: str) -> Series:
    """One value of each row; NaN where it is missing or not finite."""
    values = np.array([row.get(key) for row in rows], dtype=float)
    return np.where(np.isfinite(values), values, np.nan)


def _curves(rows: Rows) -> list[tuple[int, str, Int[np.ndarray, " points"], Series, str]]:
    """For each curve that has points: its panel, its name, its rows, its values and its mode."""
    loss = column(rows, "loss")
    trained = np.flatnonzero(np.isfinite(loss))
    windows = np.array_split(trained, min(len(trained), MAX_POINTS)) if len(trained) else []
    middles = np.array([window[len(window) // 2] for window in windows], dtype=int)
    curves = [(1, "training loss", middles, np.array([loss[w].mean() for w in windows]), "lines")]

    for panel, key, what, mode in (
        (1, "valid_loss", "validation loss", "markers"),
        (2, "bleu", "BLEU", "lines+markers"),
        (3, "lr", "learning rate", "lines"),
    ):
        values = column(rows, key)
        at = spread(np.flatnonzero(np.isfinite(values)), MAX_POINTS)
        curves.append((panel, what, at, values[at], mode))

    edges = spread(np.arange(len(rows)), SPEED_WINDOWS + 1)
    timed = [rows[i] for i in edges]
    tokens, seconds = np.diff(column(timed, "tokens")), np.diff(column(timed, "seconds"))
    known = seconds > 0
    curves.append((4, "tokens a second", edges[1:][known], tokens[known] / seconds[known], "lines"))
    return [curve for curve in curves if len(curve[2])]


def spread(indices: Int[np.ndarray, " all"], most: int) -> Int[np.ndarray, " some"]:
    """At most `most` of `indices`, evenly spaced, with the first and the last."""
    return indices[np.linspace(0, len(indices) - 1, min(most, len(indices))).round().astype(int)]

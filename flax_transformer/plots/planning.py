"""The planner's page: optimal sizes by budget, and loss against size at equal compute."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import plotly.graph_objects as go

from flax_transformer.plots.page import Block, Html, heading, table, tag, write_page
from flax_transformer.plots.style import BLUE, INK, ORANGE, literal, new_figure

Point = tuple[float, float]  # parameters and loss
Budget = tuple[int, float]  # GPUs and days

CURVE_COLOURS = ("#d5dbe3", "#aab4c0", BLUE, "#6b7785", "#39434f")  # the plan's is the middle one


def budget_grid(labels: Mapping[Budget, str], own: Budget | None) -> Html:
    """A cell for each budget, with the reader's `own` marked."""
    gpus = sorted({count for count, _ in labels})
    rows = []
    for days in sorted({days for _, days in labels}):
        cells = [tag("mark" if (n, days) == own else "span", labels[n, days]) for n in gpus]
        rows.append([tag("b", f"{days:.3g}"), *cells])
    header = [f"{count:,}\nGPUs" if count > 1 else "1\nGPU" for count in gpus]
    return table(["Days", *header], rows, "budgets")


def equal_compute_figure(
    curves: Mapping[str, Sequence[Point]], optima: Sequence[Point], marks: Mapping[str, Point]
) -> go.Figure:
    """A named curve for each amount of compute, with a star at its least loss."""
    traces = [
        _scatter(name, points, mode="lines", line_color=colour)
        for (name, points), colour in zip(curves.items(), CURVE_COLOURS, strict=True)
    ]
    star = {"symbol": "star", "size": 15, "color": INK}
    traces.append(_scatter("Least loss: the optimum", optima, mode="markers", marker=star))
    for (name, point), symbol in zip(marks.items(), ("circle-open", "diamond-open"), strict=False):
        marker = {"symbol": symbol, "size": 18, "color": ORANGE, "line_width": 3}
        traces.append(_scatter(name, [point], mode="markers", marker=marker))
    return new_figure(
        traces,
        height=600,
        legend={"yref": "container", "y": 0},
        xaxis={"type": "log", "title": "Parameters", "dtick": 1},
        yaxis={"title": "Loss (nats a token)"},
    )


def planning_page(
    answer: Sequence[tuple[str, str]], sections: Sequence[tuple[str, str, Block]], path: str | Path
) -> Path:
    """The answer's rows, then each section's heading, explanation and figure."""
    blocks: list[Block] = [table([], answer)]
    for title, explanation, figure in sections:
        blocks += [heading(title), explanation, figure]
    return write_page(path, "Training plan", blocks)


def _scatter(name: str, points: Sequence[Point], **style: object) -> go.Scatter:
    sizes, losses = zip(*points, strict=True)
    hover = "%{x:,.4~r} parameters, loss %{y:.3f}"
    return go.Scatter(x=sizes, y=losses, name=literal(name), hovertemplate=hover, **style)

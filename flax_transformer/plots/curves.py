"""The curves of one or more training runs: loss, BLEU, learning rate and speed."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float, Int

from flax_transformer.plots import style
from flax_transformer.plots.style import COLOURS, MUTED, ORANGE, above, literal

Rows = Sequence[Mapping[str, Any]]
Series = Float[np.ndarray, " rows"]

MOST_POINTS = 500
MOST_SPEEDS = 60  # single steps are too noisy to time
CLOCKS = {"Steps": ("step", 1), "Minutes": ("seconds", 60), "Tokens": ("tokens", 1)}
PANELS = (
    "<b>Loss</b>  line: training, dots: validation",
    "<b>BLEU</b>  on validation pairs",
    "<b>Learning rate</b>",
    "<b>Speed</b>  tokens a second",
)


def training_figure(runs: Mapping[str, Rows]) -> go.Figure:
    """Overlay the runs, each given by its name and the rows of its `metrics.jsonl`.

    A long run's training loss is averaged over windows of steps.
    """
    traces: list = []
    places, drawn = [], set()
    for (name, rows), colour in zip(runs.items(), cycle(COLOURS)):
        for number, (panel, what, at, values, mode) in enumerate(_curves(rows)):
            drawn.add(panel)
            chosen = [rows[i] for i in at]
            # With several runs, colour tells them apart, and a validation is a ring of it.
            fill = colour if mode != "markers" else "white" if len(runs) > 1 else ORANGE
            ring = {"color": colour if fill == "white" else "white", "width": 1.5}
            places.append({c: column(chosen, key) / unit for c, (key, unit) in CLOCKS.items()})
            traces.append(
                go.Scatter(
                    x=places[-1]["Steps"].tolist(),
                    y=values.tolist(),
                    xaxis=f"x{panel}",
                    yaxis=f"y{panel}",
                    name=literal(name),
                    legendgroup=str(len(traces) - number),
                    showlegend=number == 0,
                    cliponaxis=False,
                    mode=mode if len(at) > 1 else "markers",
                    line={"color": colour, "width": 1.5},
                    marker={"color": fill, "size": 9, "line": ring},
                    hovertemplate=f"{what}: %{{y:,.4~r}} at %{{x}}<extra>{literal(name)}</extra>",
                )
            )

    layout = style.panels(PANELS, columns=2, xgap=0.15, ygap=0.3)
    for panel in range(1, len(PANELS) + 1):
        layout[f"xaxis{panel}"] = {"anchor": f"y{panel}", "title": "Steps"}
        layout[f"yaxis{panel}"] = {"anchor": f"x{panel}", "rangemode": "tozero"}
        if panel not in drawn:
            layout["annotations"].append(above(panel, "Nothing yet", yshift=-40, font_color=MUTED))
    layout["yaxis3"]["exponentformat"] = "none"

    buttons = []
    for clock in CLOCKS:
        changes: dict[str, Any] = {}
        for axis in ("xaxis", "xaxis2", "xaxis3", "xaxis4"):
            changes |= {f"{axis}.title.text": clock, f"{axis}.autorange": True}
        moved = {"x": [place[clock].round(4).tolist() for place in places]}
        buttons.append({"label": clock, "method": "update", "args": [moved, changes]})
    return style.new_figure(
        traces,
        height=740,
        margin={"t": 90},
        showlegend=len(runs) > 1,
        legend={"yref": "container", "y": 0},
        updatemenus=[style.menu(buttons, type="buttons", direction="right", pad={"b": 40})],
        **layout,
    )


def set_names(rows: Rows) -> list[str]:
    """The validation sets of a run that has several. Each has keys such as `bleu/en:de`."""
    keys = dict.fromkeys(key for row in rows if "bleu" in row for key in row)
    return [key.removeprefix("bleu/") for key in keys if key.startswith("bleu/")]


def sets_figure(runs: Mapping[str, Rows]) -> go.Figure:
    """The BLEU and the loss on each validation set of each run."""
    sets = [(run, name) for run, rows in runs.items() for name in set_names(rows)]
    traces = []
    for (run, name), colour in zip(sets, cycle(COLOURS)):
        rows = [row for row in runs[run] if f"bleu/{name}" in row]
        label = literal(f"{run}: {name}" if len(runs) > 1 else name)
        traces += [
            go.Scatter(
                x=column(rows, "step").tolist(),
                y=column(rows, f"{key}/{name}").tolist(),
                xaxis=f"x{panel}",
                yaxis=f"y{panel}",
                name=label,
                legendgroup=label,
                showlegend=panel == 1,
                mode="lines+markers",
                line={"color": colour, "width": 1.5},
                hovertemplate=f"%{{y:,.4~r}} at %{{x}}<extra>{label}</extra>",
            )
            for panel, key in enumerate(("valid_loss", "bleu"), 1)
        ]
    layout = style.panels(("<b>Loss</b>", "<b>BLEU</b>"), columns=2, xgap=0.15)
    for panel in (1, 2):
        layout[f"xaxis{panel}"] = {"anchor": f"y{panel}", "title": "Steps"}
        layout[f"yaxis{panel}"] = {"anchor": f"x{panel}", "rangemode": "tozero"}
    return style.new_figure(traces, height=400, legend={"yref": "container", "y": 0}, **layout)


def column(rows: Rows, key: str) -> Series:
    """One value of each row; NaN where it is missing or not finite."""
    values = np.array([row.get(key) for row in rows], dtype=float)
    return np.where(np.isfinite(values), values, np.nan)


def _curves(rows: Rows) -> list[tuple[int, str, Int[np.ndarray, " points"], Series, str]]:
    """For each curve that has points: its panel, its name, its rows, its values and its mode."""
    loss = column(rows, "loss")
    trained = np.flatnonzero(np.isfinite(loss))
    windows = np.array_split(trained, min(len(trained), MOST_POINTS)) if len(trained) else []
    middles = np.array([window[len(window) // 2] for window in windows], dtype=int)
    curves = [(1, "training loss", middles, np.array([loss[w].mean() for w in windows]), "lines")]

    for panel, key, what, mode in (
        (1, "valid_loss", "validation loss", "markers"),
        (2, "bleu", "BLEU", "lines+markers"),
        (3, "lr", "learning rate", "lines"),
    ):
        values = column(rows, key)
        at = spread(np.flatnonzero(np.isfinite(values)), MOST_POINTS)
        curves.append((panel, what, at, values[at], mode))

    edges = spread(np.arange(len(rows)), MOST_SPEEDS + 1)
    timed = [rows[i] for i in edges]
    tokens, seconds = np.diff(column(timed, "tokens")), np.diff(column(timed, "seconds"))
    known = seconds > 0
    curves.append((4, "tokens a second", edges[1:][known], tokens[known] / seconds[known], "lines"))
    return [curve for curve in curves if len(curve[2])]


def spread(indices: Int[np.ndarray, " all"], most: int) -> Int[np.ndarray, " some"]:
    """At most `most` of `indices`, evenly spaced, with the first and the last."""
    return indices[np.linspace(0, len(indices) - 1, min(most, len(indices))).round().astype(int)]

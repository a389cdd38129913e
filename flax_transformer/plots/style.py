"""What all figures share: the colours, the layout, and the escaping of users' text."""

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import plotly.graph_objects as go

Axis = dict[str, Any]
# What a selector's choice changes: in the traces, with a value for each one; and in the layout.
View = tuple[dict[str, Any], dict[str, Any]]

INK, MUTED, RULE = "#1f2933", "#616e7c", "#e4e7eb"
BLUE, ORANGE, GREEN, RED = "#2563eb", "#e07b00", "#0b8f63", "#d12d2d"
COLOURS = (BLUE, ORANGE, GREEN, "#b83d8f", "#6d4fd1", "#0e93b0", "#8a6a1c", RED)
FONT = "system-ui, 'Segoe UI', Roboto, Helvetica, Arial, 'Noto Sans CJK SC', sans-serif"

# This scale darkens early, because attention spread over a long sentence has small weights.
WEIGHTS = [(0, "#f7f9fc"), (0.08, "#cfe0fa"), (0.25, "#7fabf2"), (0.55, BLUE), (1, "#10205c")]
SIGNED = [(0, "#e8963a"), (0.5, "#fafafa"), (1, "#5b8def")]

_AXIS = {
    "gridcolor": RULE,
    "zeroline": False,
    "ticks": "",
    "ticklabelstandoff": 4,
    "automargin": True,
    "autotickangles": [0, -90],
    "title": {"font": {"size": 13, "color": MUTED}, "standoff": 10},
}
_TEMPLATE = {
    "layout": {
        "font": {"family": FONT, "size": 13, "color": INK},
        "colorway": COLOURS,
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "margin": {"l": 60, "r": 20, "t": 50, "b": 50},
        "title": {"x": 0, "xref": "paper", "font": {"size": 15}},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "hoverlabel": {"bgcolor": "white", "font": {"color": INK}, "namelength": -1},
        "xaxis": _AXIS,
        "yaxis": _AXIS,
    }
}
_CORNER = {"x": 0, "y": 1, "xanchor": "left", "yanchor": "bottom"}  # above a plot, on the left

# Plotly would read these as tags, entities, %{…} templates or $…$ TeX.
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "%": "&#37;", "$": "&#36;"})


def new_figure(traces: Sequence[Any], **layout: Any) -> go.Figure:
    return go.Figure(list(traces), {"template": _TEMPLATE, **layout})


def literal(text: str) -> str:
    """`text` in the form that Plotly shows as typed, in a label, a title or a hover."""
    return text.translate(_ENTITIES)


def text_width(text: str) -> float:
    """About how many pixels `text` takes; Chinese characters are square."""
    return 13 * sum(1 if unicodedata.east_asian_width(c) in "WF" else 0.6 for c in text)


def label_axis(labels: Sequence[str], reverse: bool = False) -> Axis:
    """An axis with a cell for each label. It is numeric, as a category axis merges repeats."""
    span = [len(labels) - 0.5, -0.5] if reverse else [-0.5, len(labels) - 0.5]
    ticks = {"tickvals": list(range(len(labels))), "ticktext": list(map(literal, labels))}
    return ticks | {"tickmode": "array", "range": span, "showgrid": False}


def panels(
    titles: Sequence[str], axes: Sequence[tuple[Axis, Axis]], columns: int, **gaps: float
) -> dict[str, Any]:
    """A layout of panels, whose axes are x1 and y1, x2 and y2, and so on. A title is markup."""
    grid = {"rows": len(titles) // columns, "columns": columns, "pattern": "independent", **gaps}
    layout: dict[str, Any] = {"grid": grid, "annotations": []}
    for number, (title, (x, y)) in enumerate(zip(titles, axes, strict=True), 1):
        n = number if number > 1 else ""
        place = {"xref": f"x{n} domain", "yref": f"y{n} domain", **_CORNER}
        layout["annotations"].append({"text": title, "showarrow": False, **place})
        layout |= {f"xaxis{n}": x | {"anchor": f"y{n}"}, f"yaxis{n}": y | {"anchor": f"x{n}"}}
    return layout


def with_selector(
    figure: go.Figure, name: str, views: Mapping[str, View], active: int = 0, above: int = 40
) -> go.Figure:
    """`figure` in its `active` view, with a selector of the views `above` pixels over the plot.

    A page shows that as a <select> labelled `name`.
    """
    figure.plotly_update(*list(views.values())[active])
    buttons = [{"label": literal(it), "method": "update", "args": views[it]} for it in views]
    menu = {"name": name, "buttons": buttons, "active": active, "bgcolor": "white", **_CORNER}
    figure.layout.updatemenus += (menu | {"pad": {"b": above}},)
    return figure

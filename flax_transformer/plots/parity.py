"""The comparison of Flax with PyTorch: each error against its tolerance, and two loss curves."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import plotly.graph_objects as go
from numpy.typing import ArrayLike

from flax_transformer.errors import InputError
from flax_transformer.plots import style
from flax_transformer.plots.page import Block, heading, verdict, write_page
from flax_transformer.plots.style import BLUE, INK, MUTED, ORANGE, RED, View, literal

Check: TypeAlias = Any  # of `parity.report`, which this package may not import
MAX_TICKS = 14  # as many names as fit across a phone


def errors_figure(checks: Sequence[Check]) -> go.Figure:
    """Error by layer against the tolerance, with a selector for what was compared.

    It takes the `checks` of a comparison's report, and opens on the first difference, if any.
    """
    if not checks:
        raise InputError("there are no checks to draw; give the `checks` of a comparison's report")
    kinds, views = list(dict.fromkeys(check.what for check in checks)), {}
    for what in kinds:
        group = [check for check in checks if check.what == what]
        failed = sum(not check.ok for check in group)
        outcome = f"{failed} of {len(group)} differ" if failed else "all agree"
        views[f"{what or 'value'}: {outcome}"] = _errors_view(group)
    # If all checks agree, skip the exact ones, which would show only zeros.
    shown = min(checks, key=lambda check: (check.ok, check.ok and check.error == 0))
    dashes = {"color": INK, "dash": "dash", "width": 1.5}
    traces = [
        go.Scatter(name="tolerance", mode="lines", line=dashes, hoverinfo="skip"),
        go.Scatter(name="agrees", marker_color=BLUE),
        go.Scatter(name="differs", marker_color=RED, marker_symbol="x"),
    ]
    for dots in traces[1:]:
        dots.update(mode="markers", marker_size=7, hovertemplate="%{text}")
    figure = style.new_figure(traces, height=540)
    return style.with_selector(figure, "Compared", views, kinds.index(shown.what))


def losses_figure(flax_losses: ArrayLike, torch_losses: ArrayLike) -> go.Figure:
    """Both models' loss at each step of the same training, and the gap between them."""
    ours, theirs = np.asarray(flax_losses, float), np.asarray(torch_losses, float)
    if ours.ndim != 1 or ours.shape != theirs.shape:
        raise InputError(f"the losses have shapes {ours.shape} and {theirs.shape}; give one a step")
    gaps, mode = np.abs(ours - theirs), "lines" if len(ours) > 1 else "markers"
    axis = _error_axis(gaps, "|Flax − PyTorch|")
    gap = go.Scatter(x0=1, y=_heights(gaps, axis), name="gap", mode="markers", marker_color=MUTED)
    gap.update(text=[f"{each:.1e}" for each in gaps], hovertemplate="%{text}", showlegend=False)
    traces = [
        go.Scatter(x0=1, y=ours, name="Flax", mode=mode, line={"color": "#9dbcf7", "width": 6}),
        go.Scatter(x0=1, y=theirs, name="PyTorch", mode=mode, line={"color": ORANGE}),
        gap.update(xaxis="x2", yaxis="y2", marker_size=5),
    ]
    axes = [({"title": "Step"}, y) for y in ({"title": "Loss", "hoverformat": ".6f"}, axis)]
    layout = style.panels(["", ""], axes, columns=2)
    return style.new_figure(traces, height=380, hovermode="x unified", **layout)


def parity_page(report: Any, losses: tuple[ArrayLike, ArrayLike] | None, path: str | Path) -> Path:
    """`losses` are those of Flax and PyTorch, if they trained in lockstep."""
    blocks: list[Block] = [
        verdict(report.ok, report.summary()),
        heading("Error by layer"),
        "Both models get the same weights and inputs. Each dot is one tensor, in the order of the "
        "checks: its largest difference, divided by its largest value.",
        errors_figure(report.checks),
    ]
    if losses:
        note = "The same start and the same batches, so the two curves should lie on each other."
        blocks += [heading("Training in lockstep"), note, losses_figure(*losses)]
    return write_page(path, "Flax against PyTorch", blocks)


def _errors_view(checks: Sequence[Check]) -> View:
    """The tolerance, level across each check's place; the checks that agree; those that differ."""
    errors, limits = np.array([(check.error, check.tolerance) for check in checks]).T
    y_axis, count = _error_axis([*errors, *limits], "Error"), len(checks)
    places = [[i for i, check in enumerate(checks) if check.ok == ok] for ok in (True, False)]
    texts = [
        f"<b>{literal(check.name)}</b><br>error {check.error:.1e}, tolerance {check.tolerance:.0e}"
        for check in checks
    ]
    traces = {
        "x": [[i + side for i in range(count) for side in (-0.5, 0.5)], *places],
        "y": [_heights(each, y_axis) for each in (limits.repeat(2), *(errors[i] for i in places))],
        "text": [[texts[i] for i in each] for each in ([], *places)],
    }
    # Many checks get only some ticks, which name their layers.
    names = [literal(check.name) for check in checks]
    if count > MAX_TICKS:
        names = [re.sub(r"(\.\d+)\..*", r"\1", name) for name in names]
    ticks = range(0, count, math.ceil(count / MAX_TICKS))
    x_axis: dict[str, Any] = {"tickvals": list(ticks), "ticktext": [names[i] for i in ticks]}
    x_axis["range"] = [-0.5 - count / 100, count * 1.01 - 0.5]
    return traces, {"xaxis": x_axis, "yaxis": y_axis}


def _error_axis(values: Iterable[float], title: str) -> dict[str, Any]:
    """A logarithmic axis around `values`. Its end ticks stand for 0 and for what is not finite."""
    powers = [math.log10(value) for value in values if 0 < value < math.inf] or [0]
    low, high = math.floor(min(powers)), math.ceil(max(powers))
    stride = math.ceil((high - low + 1) / 5)
    inner = list(range(low, high + stride, stride))
    ticks = [inner[0] - stride, *inner, inner[-1] + stride]
    return {
        "type": "log",
        "title": {"text": title},
        "range": [ticks[0] - stride / 3, ticks[-1] + stride / 3],
        "tickvals": [10.0**power for power in ticks],
        "ticktext": ["0", *(f"1e{power}" for power in inner), "∞"],
    }


def _heights(errors: Iterable[float], axis: dict[str, Any]) -> list[float]:
    """Where the errors lie on an `_error_axis`."""
    bottom, *_, top = axis["tickvals"]
    return [max(float(error), bottom) if error < math.inf else top for error in errors]

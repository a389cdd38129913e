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
from flax_transformer.plots.style import BLUE, INK, MUTED, ORANGE, RED, literal

Check: TypeAlias = Any  # of `parity.report`, which this package may not import
MAX_TICKS = 14  # as many names as fit across a phone


def errors_figure(checks: Sequence[Check]) -> go.Figure:
    """Error by layer against the tolerance, with a selector for what was compared.

    It takes the `checks` of a comparison's report, and opens on the first difference, if any.
    """
    groups: dict[str, list[Check]] = {}
    for check in checks:
        groups.setdefault(check.what, []).append(check)
    if not groups:
        raise InputError("there are no checks to draw; give the `checks` of a comparison's report")
    # If all checks agree, skip the exact ones, which would show only zeros.
    shown = min(checks, key=lambda check: (check.ok, check.ok and check.error == 0)).what

    traces, views = [], {}
    for what, group in groups.items():
        sizes = [size for check in group for size in (check.error, check.tolerance)]
        y = error_axis(sizes, "Relative error")
        views[what] = {"xaxis": _layer_axis([check.name for check in group]), "yaxis": y}
        traces += [trace.update(visible=what == shown) for trace in _error_traces(group, y)]
    buttons = []
    for what, group in groups.items():
        failed = sum(not check.ok for check in group)
        outcome = f"{failed} of {len(group)} differ" if failed else "all agree"
        visible = {"visible": [kind == what for kind in groups for _ in range(3)]}
        label = literal(f"{what or 'value'}: {outcome}")
        buttons.append({"label": label, "method": "update", "args": [visible, views[what]]})
    return style.new_figure(
        traces,
        height=540,
        updatemenus=[style.menu("Compared", buttons, list(groups).index(shown), above=40)],
        **views[shown],
    )


def losses_figure(flax_losses: ArrayLike, torch_losses: ArrayLike) -> go.Figure:
    """Both models' loss at each step of the same training, and the gap between them."""
    ours, theirs = np.asarray(flax_losses, float), np.asarray(torch_losses, float)
    if ours.ndim != 1 or ours.shape != theirs.shape:
        raise InputError(f"the losses have shapes {ours.shape} and {theirs.shape}; give one a step")
    steps, gaps = np.arange(1, len(ours) + 1), np.abs(ours - theirs)
    axis = error_axis(gaps, "|Flax − PyTorch|")
    mode = "lines" if len(steps) > 1 else "markers"
    traces = [
        go.Scatter(x=steps, y=ours, name="Flax", mode=mode, line={"color": "#9dbcf7", "width": 6}),
        go.Scatter(x=steps, y=theirs, name="PyTorch", mode=mode, line={"color": ORANGE}),
        error_dots(gaps, axis, "gap", MUTED, x=steps, xaxis="x2", yaxis="y2", showlegend=False),
    ]
    return style.new_figure(
        traces,
        height=380,
        hovermode="x unified",
        xaxis={"title": "Step"},
        yaxis={"title": "Loss", "hoverformat": ".6f"},
        xaxis2={"title": "Step"},
        yaxis2=axis,
        **style.panels(["", ""], columns=2),
    )


def error_axis(values: Iterable[float], title: str) -> dict[str, Any]:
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


def error_dots(errors: Any, axis: dict, name: str, colour: str, **more: Any) -> go.Scatter:
    """A dot for each error, on an `error_axis`."""
    bottom, *_, top = axis["tickvals"]
    return go.Scatter(
        x=list(range(len(errors))),
        y=[max(float(error), bottom) if error < math.inf else top for error in errors],
        text=[f"{error:.1e}" for error in errors],
        name=name,
        mode="markers",
        marker={"color": colour, "size": 5 if len(errors) > 60 else 9},
        hovertemplate="%{text}",
    ).update(more)


def tolerance_line(tolerances: Sequence[float], axis: dict, name: str, colour: str) -> go.Scatter:
    """A dashed line, level across the place of each dot."""
    edges = [edge for i in range(len(tolerances)) for edge in (i - 0.5, i + 0.5)]
    looks = {"mode": "lines", "line": {"color": colour, "dash": "dash", "width": 1.5}}
    line = error_dots(np.repeat(tolerances, 2), axis, name, colour, x=edges, **looks)
    return line.update(hovertemplate=None, hoverinfo="skip")


def parity_page(checks: Sequence[Check], lockstep: Any, path: str | Path) -> Path:
    """`lockstep` is None, or holds each side's losses."""
    failed = [check for check in checks if not check.ok]
    outcome = f"All {len(checks):,} checks agree within their tolerances."
    if failed:
        first = failed[0]
        outcome = (
            f"First difference: {first.name} ({first.what}), with error {first.error:.1e} against "
            f"a tolerance of {first.tolerance:.0e}. "
            f"{len(failed):,} of {len(checks):,} checks differ."
        )
    blocks: list[Block] = [
        verdict(not failed, outcome),
        heading("Error by layer"),
        "Both models get the same weights and inputs. Each dot is one tensor, in the order of the "
        "checks: its largest difference, divided by its largest value.",
        errors_figure(checks),
    ]
    if lockstep is not None:
        blocks += [
            heading("Training in lockstep"),
            "The same start and the same batches, so the two curves should lie on each other.",
            losses_figure(lockstep.flax_losses, lockstep.torch_losses),
        ]
    return write_page(path, "Flax against PyTorch", blocks)


def _error_traces(group: Sequence[Check], axis: dict[str, Any]) -> list[go.Scatter]:
    """The tolerance, the checks that agree and those that differ."""
    traces = [tolerance_line([check.tolerance for check in group], axis, "tolerance", INK)]
    for ok, name, colour, symbol in (True, "agrees", BLUE, "circle"), (False, "differs", RED, "x"):
        chosen = {i: check for i, check in enumerate(group) if check.ok == ok}
        texts = [
            f"<b>{literal(c.name)}</b><br>error {c.error:.1e}, tolerance {c.tolerance:.0e}"
            for c in chosen.values()
        ]
        dots = error_dots([check.error for check in chosen.values()], axis, name, colour)
        traces.append(dots.update(x=list(chosen), text=texts, marker_symbol=symbol))
    return traces


def _layer_axis(names: Sequence[str]) -> dict[str, Any]:
    """A tick for each check if they are few. Otherwise the ticks are spaced, and name layers."""
    ticks = dict(list(enumerate(names))[:: math.ceil(len(names) / MAX_TICKS)])
    if len(names) > MAX_TICKS:
        ticks = {index: re.sub(r"(\.\d+)\..*", r"\1", name) for index, name in ticks.items()}
    return {
        "tickvals": list(ticks),
        "ticktext": [literal(name) for name in ticks.values()],
        "range": [-0.5 - len(names) / 100, len(names) * 1.01 - 0.5],
    }

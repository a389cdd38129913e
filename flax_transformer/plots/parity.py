"""The comparison of Flax with PyTorch: each error against its tolerance, and two loss curves."""

import math
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import plotly.graph_objects as go
from numpy.typing import ArrayLike

from flax_transformer.errors import InputError
from flax_transformer.plots.page import Block, heading, table, tag, verdict, write_page
from flax_transformer.plots.style import (
    BLUE,
    INK,
    MUTED,
    ORANGE,
    RED,
    error_axis,
    literal,
    menu,
    new_figure,
    on_axis,
)

MOST_TICKS = 40


class Check(Protocol):
    """What a figure reads of a `parity.Check`."""

    @property
    def name(self) -> str: ...
    @property
    def what(self) -> str: ...
    @property
    def error(self) -> float: ...
    @property
    def tolerance(self) -> float: ...
    @property
    def ok(self) -> bool: ...


def errors_figure(checks: Sequence[Check]) -> go.Figure:
    """Error by layer against the tolerance, with a selector for what was compared.

    It takes the `checks` of a comparison's report, and opens on the first difference, if any.
    """
    groups = _by_kind(checks)
    if not groups:
        raise InputError("there are no checks to draw; give the `checks` of a comparison's report")
    # If all agree, it passes over the exact checks, which would show only zeros.
    shown = min(checks, key=lambda check: (check.ok, check.ok and check.error == 0)).what

    traces, views = [], {}
    for what, group in groups.items():
        sizes = [size for check in group for size in (check.error, check.tolerance)]
        y = error_axis(sizes, "Relative error")
        views[what] = {"xaxis": _layer_axis([check.name for check in group]), "yaxis": y}
        traces += _error_traces(group, y, visible=what == shown)
    buttons = [
        {
            "label": literal(_title(what, groups[what])),
            "method": "update",
            "args": [{"visible": [kind == what for kind in groups for _ in range(3)]}, view],
        }
        for what, view in views.items()
    ]
    return new_figure(
        traces,
        height=540,
        margin={"t": 80},
        legend={"orientation": "h", "x": 1, "xanchor": "right", "y": 1.02, "yanchor": "bottom"},
        updatemenus=[menu(buttons, active=list(groups).index(shown), pad={"b": 12})],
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
        go.Scatter(
            x=steps,
            y=[on_axis(gap, axis) for gap in gaps],
            text=[f"{gap:.1e}" for gap in gaps],
            name="gap",
            mode="markers",
            marker={"color": MUTED, "size": 4},
            xaxis="x2",
            yaxis="y2",
            showlegend=False,
            hovertemplate="%{text}",
        ),
    ]
    return new_figure(
        traces,
        height=380,
        hovermode="x unified",
        legend={"orientation": "h", "y": 1, "yanchor": "bottom"},
        xaxis={"title": "Step", "domain": [0, 0.45]},
        yaxis={"title": "Loss", "hoverformat": ".6f"},
        xaxis2={"title": "Step", "domain": [0.56, 1], "anchor": "y2"},
        yaxis2=axis | {"anchor": "x2"},
    )


def parity_page(checks: Sequence[Check], lockstep: Any, path: str | Path) -> Path:
    """`lockstep` is None, or holds each side's `*_losses` and `*_tokens_per_second`."""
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
        speeds = lockstep.flax_tokens_per_second, lockstep.torch_tokens_per_second
        blocks += [
            heading("Training in lockstep"),
            "The same start and the same batches, so the two curves should lie on each other. "
            "Flax trained {:,.0f} tokens a second, and PyTorch {:,.0f}.".format(*speeds),
            losses_figure(lockstep.flax_losses, lockstep.torch_losses),
        ]
    return write_page(path, "Flax against PyTorch", [*blocks, heading("Summary"), _summary(checks)])


def _by_kind(checks: Sequence[Check]) -> dict[str, list[Check]]:
    groups: dict[str, list[Check]] = {}
    for check in checks:
        groups.setdefault(check.what, []).append(check)
    return groups


def _title(what: str, group: Sequence[Check]) -> str:
    failed = sum(not check.ok for check in group)
    return f"{what or 'value'}: " + (f"{failed} of {len(group)} differ" if failed else "all agree")


def _error_traces(group: Sequence[Check], axis: dict[str, Any], visible: bool) -> list[go.Scatter]:
    """The tolerance, the checks that agree and those that differ."""
    traces = [
        go.Scatter(
            x=[edge for i in range(len(group)) for edge in (i - 0.5, i + 0.5)],
            y=[on_axis(check.tolerance, axis) for check in group for _ in range(2)],
            name="tolerance",
            mode="lines",
            line={"color": INK, "dash": "dash", "width": 1.5},
            hoverinfo="skip",
            visible=visible,
        )
    ]
    for ok, name, colour, symbol in (
        (True, "agrees", BLUE, "circle"),
        (False, "differs", RED, "x"),
    ):
        chosen = {i: check for i, check in enumerate(group) if check.ok == ok}
        traces.append(
            go.Scatter(
                x=list(chosen),
                y=[on_axis(check.error, axis) for check in chosen.values()],
                text=[
                    f"<b>{literal(c.name)}</b><br>error {c.error:.1e}, tolerance {c.tolerance:.0e}"
                    for c in chosen.values()
                ],
                name=name,
                mode="markers",
                marker={"color": colour, "size": 6 if len(group) > 60 else 9, "symbol": symbol},
                hovertemplate="%{text}<extra></extra>",
                visible=visible,
            )
        )
    return traces


def _layer_axis(names: Sequence[str]) -> dict[str, Any]:
    """A tick for each place if they are few; otherwise one where each layer begins."""

    def layer(index: int) -> str:
        numbered = re.match(r".*?\.\d+(?=\.|$)", names[index])
        return numbered[0] if numbered else names[index].split(".")[0]

    ticks = dict(enumerate(names))
    if len(names) > MOST_TICKS:
        ticks, free = {}, 0.0
        for name, run in groupby(range(len(names)), layer):
            first, *rest = run
            # A short run would crowd the label of the layer that follows it.
            if first >= free and (len(rest) + 1) * MOST_TICKS >= len(names):
                ticks[first], free = name, first + len(names) / MOST_TICKS
        ticks = ticks or dict(list(enumerate(names))[:: math.ceil(len(names) / MOST_TICKS)])
    return {
        "tickvals": list(ticks),
        "ticktext": [literal(name) for name in ticks.values()],
        "tickangle": -35,
        "range": [-0.5 - len(names) / 100, len(names) * 1.01 - 0.5],
    }


def _summary(checks: Sequence[Check]) -> Block:
    rows = []
    for what, group in _by_kind(checks).items():
        failed = [check for check in group if not check.ok]
        shown = failed[0] if failed else max(group, key=lambda check: check.error)
        outcome = tag("b", f"{len(failed)} differ", class_="differs") if failed else "agree"
        rows.append(
            [what, len(group), outcome, shown.name, f"{shown.error:.1e}", f"{shown.tolerance:.0e}"]
        )
    header = ["Compared", "Checks", "Verdict", "First difference, or largest error"]
    return table([*header, "Error", "Tolerance"], rows)

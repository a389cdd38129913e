"""The hand-traced layer as a walk-through, and how closely both frameworks reproduce it."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import plotly.graph_objects as go

from flax_transformer.plots import style
from flax_transformer.plots.page import Block, Html, heading, tag, verdict, write_page
from flax_transformer.plots.parity import errors_figure
from flax_transformer.plots.style import SIGNED, View

Step: TypeAlias = Any  # of `parity.trace`, which this package may not import

# The paragraph that comes before the matrix of each name.
STORY = {
    "emb": "Attention alone cannot tell the order of tokens, so each one's vector gets its "
    "position added. The norm then gives each row a mean of 0 and a deviation of 1. That cancels "
    "these toy positions, which are constant along a row; a real model's sinusoids survive it.",
    "Wq1": "Each head has its own weights for queries, keys and values. Wo will join the heads.",
    "Q1": "A token's query says what it looks for, its key what it offers, and its value what it "
    "hands over when chosen.",
    "K1T": "Every query meets every key: row i, column j scores how well token j suits token i.",
    "Mask": "A token must not see those after it, so their scores become −∞.",
    "Scores1_softmax": "Softmax turns each row into weights that sum to 1, and −∞ into 0. "
    "Each token then takes the values' weighted mean.",
    "Z": "The heads are joined and mixed. The result is added to the input, so attention only has "
    "to supply a correction.",
    "Wff1": "Each token now passes alone through a small network: expand, cut off what is "
    "negative, contract. A real layer adds the result to its input too; the trace does not.",
    "next_layer_ln": "A product with a random matrix, Wnext (not shown), stands in for further "
    "layers. Then each token scores every word of the vocabulary, and softmax gives the "
    "probabilities for the word that follows.",
}


def trace_figure(steps: Sequence[Step]) -> go.Figure:
    """One matrix of the hand trace from Flax, PyTorch and the notebook, with a selector."""
    sources = ("Flax", "PyTorch", "Notebook")

    def view(step: Step) -> View:
        matrices = [np.atleast_2d(m) for m in (step.flax, step.torch, step.notebook)]
        largest = _largest(step.flax)
        cells = {
            # Plotly cannot colour −∞, so it gets the darkest orange. Only the texts are read out.
            "z": [np.nan_to_num(m, neginf=-largest, posinf=largest).tolist() for m in matrices],
            "text": [[[_number(value) for value in row] for row in m] for m in matrices],
            "hovertext": [[[_number(value, 6) for value in row] for row in m] for m in matrices],
            "textfont.size": [12 if matrices[0].shape[1] <= 5 else 9] * 3,
        }
        return cells, {}

    traces = []
    for n, source in enumerate(sources, 1):
        hover = f"{source}, row %{{y}}, column %{{x}}: %{{hovertext}}<extra></extra>"
        cells = go.Heatmap(texttemplate="%{text}", hovertemplate=hover, xgap=1, ygap=1)
        traces.append(cells.update(xaxis=f"x{n}", yaxis=f"y{n}", coloraxis="coloraxis"))
    axes = {"visible": False}, {"visible": False, "autorange": "reversed"}
    figure = style.new_figure(
        traces,
        height=320,
        margin={"l": 4, "r": 4, "t": 30, "b": 10},
        coloraxis={"colorscale": SIGNED, "cmid": 0, "showscale": False},
        **style.panels([f"<b>{each}</b>" for each in sources], [axes] * 3, columns=3, xgap=0.1),
    )
    first = next((i for i, step in enumerate(steps) if not step.ok), 0)
    return style.with_selector(figure, "Matrix", {step.name: view(step) for step in steps}, first)


def trace_errors_figure(steps: Sequence[Step]) -> go.Figure:
    """Each matrix's largest difference from the notebook, and between the two frameworks."""
    return errors_figure([check for step in steps for check in step.checks])


def trace_page(steps: Sequence[Step], path: str | Path) -> Path:
    failed = [step.name for step in steps if not step.ok]
    outcome = f"Flax, PyTorch and the notebook agree on all {len(steps)} matrices."
    if failed:
        outcome = f"{len(failed)} of {len(steps)} matrices differ. The first is {failed[0]}."
    blocks: list[Block] = [
        verdict(not failed, outcome),
        "One Transformer layer, small enough to check with a pencil. A row is a token, and weights "
        "multiply from the right. The numbers come from the real Flax sublayers: blue is positive "
        "and orange negative. Under each matrix is its largest difference from PyTorch, and from "
        "“the notebook”: a worked example of the same layer, whose inputs and two-decimal results "
        "are kept in flax_transformer/parity/notebook_trace.json.",
    ]
    for number, (section, members) in enumerate(groupby(steps, lambda step: step.section), 1):
        parts = []
        for step in members:
            parts += [tag("p", STORY[step.name])] if step.name in STORY else []
            parts.append(_card(step))
        blocks += [heading(f"{number}. {section}"), tag("div", *parts, class_="steps")]
    blocks += [
        heading("Agreement"),
        "Choose a matrix to see it from all three sources. Point at a cell for six decimals.",
        trace_figure(steps),
        "Each dot is a matrix's largest difference. The notebook's rounding is off by up to 0.005.",
        trace_errors_figure(steps),
    ]
    return write_page(path, "One layer, traced by hand", blocks)


def _card(step: Step) -> Html:
    matrix = np.atleast_2d(step.flax)
    largest = _largest(matrix)

    def cell(value: float) -> Html:
        if not np.isfinite(value):
            return tag("td", _number(value), class_="masked")
        colour = "91 141 239" if value > 0 else "232 150 58"
        shade = f"background: rgb({colour} / {0.6 * abs(value) / largest:.2f})"
        return tag("td", _number(value), style=shade, title=_number(value, 6))

    shape = "×".join(map(str, step.flax.shape))
    notebook, frameworks = step.checks
    errors = f"notebook {notebook.error:.4f}, PyTorch {frameworks.error:.1g}"
    return tag(
        "section",
        tag("h3", step.name, tag("small", f"[{shape}]")),
        tag("p", step.formula, class_="formula"),
        tag("table", *(tag("tr", *map(cell, row)) for row in matrix), class_="matrix"),
        tag("p", f"{'✓' if step.ok else '✗'} {errors}", class_="agrees" if step.ok else "differs"),
        class_="wide" if matrix.shape[1] > 5 else "",
    )


def _largest(matrix: np.ndarray) -> float:
    return float(np.abs(matrix[np.isfinite(matrix)]).max(initial=1e-9))


def _number(value: float, decimals: int = 2) -> str:
    return f"{value:z.{decimals}f}".replace("-", "−").replace("inf", "∞")

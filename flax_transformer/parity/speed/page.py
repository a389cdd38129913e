"""The page of `compare --speed --out`."""

from pathlib import Path

import plotly.graph_objects as go

from flax_transformer.parity.speed.results import SpeedComparison
from flax_transformer.plots.page import Block, heading, table, verdict, write_page
from flax_transformer.plots.style import new_figure


def speed_page(found: SpeedComparison, path: Path) -> Path:
    sides = {"Flax": found.flax, "PyTorch": found.torch}
    speeds = [go.Bar(x0=1, y=side.training, name=name) for name, side in sides.items()]
    losses = [go.Scatter(x0=1, y=side.losses, name=name) for name, side in sides.items()]
    blocks: list[Block] = [
        verdict(False, found.doubt) if found.doubt else verdict(True, found.headline()),
        f"{found.device}; {found.model}.",
        table(["", *sides], found.rows(), "numbers"),
        "Each framework ran in a process of its own, and they took turns. A speed is the median "
        "of the rounds, with the lowest and the highest in brackets. The time to the first step "
        "includes importing and compiling. Decoding is greedy, in float32.",
        *(f"{name}: {side.settings}." for name, side in sides.items()),
        heading("Training speed"),
        _figure(speeds, "Round", "Tokens a second"),
        heading("Loss"),
        "Both start from the same weights and take the same batches. Each draws its own dropout.",
        _figure(losses, "Step", "Loss"),
        verdict(found.ok, found.agreement()),
    ]
    if found.translations:
        blocks += [heading("Translations"), table(["Source", *sides], found.translations)]
    return write_page(path, "Flax and PyTorch, side by side", blocks)


def _figure(traces: list, x_title: str, y_title: str) -> go.Figure:
    axes = {"xaxis": {"title": x_title}, "yaxis": {"title": y_title}}
    return new_figure(traces, height=340, hovermode="x unified", **axes)

"""Plotly figures for notebooks: arrays and plain records in, a `Figure` out."""

# ruff: noqa: E402  (the check for plotly comes before the imports that need it)
from flax_transformer.errors import require

require("plotly", "drawing a figure or a page")

from flax_transformer.plots.attention import attention_figure, attention_grid_figure
from flax_transformer.plots.curves import training_figure
from flax_transformer.plots.parity import errors_figure, losses_figure
from flax_transformer.plots.teaching import masks_figure, positions_figure, schedule_figure
from flax_transformer.plots.trace import trace_errors_figure, trace_figure

__all__ = [
    "attention_figure",
    "attention_grid_figure",
    "errors_figure",
    "losses_figure",
    "masks_figure",
    "positions_figure",
    "schedule_figure",
    "trace_errors_figure",
    "trace_figure",
    "training_figure",
]

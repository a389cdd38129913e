"""Plotly figures for notebooks: arrays and plain records in, a `Figure` out."""

from flax_transformer.errors import require

require("plotly", "drawing a figure or a page")

from flax_transformer.plots.attention import attention_figure, attention_grid_figure  # noqa: E402
from flax_transformer.plots.curves import training_figure  # noqa: E402

__all__ = ["attention_figure", "attention_grid_figure", "training_figure"]

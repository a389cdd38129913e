import math
import subprocess
import sys

import numpy as np
import pytest

from flax_transformer import InputError, plots
from flax_transformer.parity.report import Check


def test_errors_open_on_the_first_difference_and_keep_zero_and_nan_in_view():
    errors = {"a": 0.0, "b": 1e-7, "c": 1e-2, "d": math.nan, "e": math.inf}
    checks = [Check("a", 0, 0, "value")]
    checks += [Check(name, error, 1e-5, "gradient") for name, error in errors.items()]
    figure = plots.errors_figure(checks)
    tolerance, agrees, differs = figure.data
    axis = dict(zip(figure.layout.yaxis.ticktext, figure.layout.yaxis.tickvals, strict=True))
    assert set(tolerance.y) == {1e-5}
    assert agrees.y == (axis["0"], 1e-7)
    assert (differs.x, differs.y) == ((2, 3, 4), (1e-2, axis["∞"], axis["∞"]))
    labels = [button.label for button in figure.layout.updatemenus[0].buttons]
    assert labels == ["value: all agree", "gradient: 3 of 5 differ"]


def test_the_ticks_of_many_checks_are_few_and_name_the_layer_that_they_stand_in():
    checks = [Check(f"encoder.layers.{i}.part{j}", 1e-7, 1e-5) for i in range(6) for j in range(20)]
    axis = plots.errors_figure(checks).layout.xaxis
    assert axis.ticktext == tuple(f"encoder.layers.{index // 20}" for index in axis.tickvals)
    assert len(set(axis.ticktext)) == 6 and len(axis.ticktext) <= 14


def test_both_loss_curves_are_drawn_with_their_gap():
    flax, torch, gap = plots.losses_figure([3, 2], [3.5, 1.75]).data
    assert (list(flax.y), list(torch.y), gap.y) == ([3, 2], [3.5, 1.75], (0.5, 0.25))


def test_teaching_figures_draw_what_they_are_given():
    table = np.arange(12.0).reshape(4, 3)
    np.testing.assert_array_equal(plots.positions_figure(table).data[0].z, table.T)
    causal = np.tri(2, dtype=bool)
    masks = plots.masks_figure({"causal": causal, "wide": table > 4}, {"causal": ["a", "a"]})
    assert masks.data[0].z.tolist() == [[1, 0], [1, 1]]
    assert masks.layout.yaxis.ticktext == ("a", "a")
    assert list(plots.schedule_figure({"short": [0, 1, 0.5]}).data[0].y) == [0, 1, 0.5]


def test_an_array_with_a_batch_axis_is_refused():
    with pytest.raises(InputError, match="no batch axis"):
        plots.masks_figure({"causal": np.ones((1, 2, 2))})


def test_plots_need_neither_framework():
    code = "import sys, flax_transformer.plots; print({'jax', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_errors_that_all_agree_open_past_the_exact_checks():
    figure = plots.errors_figure([Check("a", 0, 0, "weight"), Check("a", 1e-7, 1e-5, "value")])
    assert figure.layout.updatemenus[0].active == 1

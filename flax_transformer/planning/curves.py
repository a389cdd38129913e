"""Loss against model size at equal compute, as points to draw."""

from typing import NamedTuple

import numpy as np

from flax_transformer.planning.budget import Run
from flax_transformer.planning.laws import LAWS, Law

Point = tuple[float, float]  # parameters and loss

MULTIPLES = (0.01, 0.1, 1, 10, 100)  # of the run's compute: a curve for each
SPAN = 30  # a curve runs from this many times too small to this many times too large


class Curves(NamedTuple):
    fitted_by: Law
    points: dict[str, list[Point]]
    optima: list[Point]
    marks: dict[str, Point]


def equal_compute_curves(law: Law, run: Run, mark_run: bool) -> Curves:
    """A law that predicts no loss borrows the parametric one's, and its own optimum is marked."""
    fitted_by = law if law.loss else LAWS["parametric"]

    def point(params: float, flops: float) -> Point:
        assert fitted_by.loss
        return params, fitted_by.loss(params, flops / (6 * params))

    sizes = {"This plan": run.params} if mark_run else {}
    if fitted_by is not law:
        sizes[f"Optimum by the {law.name} law"] = law.optimum(run.flops)[0]
    curves = Curves(fitted_by, {}, [], {name: point(n, run.flops) for name, n in sizes.items()})
    for multiple in MULTIPLES:
        flops = multiple * run.flops
        best, _ = fitted_by.optimum(flops)
        reach = [best / SPAN, best * SPAN, *(sizes.values() if multiple == 1 else ())]
        along = np.geomspace(min(reach), max(reach), 81).tolist()
        curves.points[f"{flops:.3g} FLOPs"] = [point(params, flops) for params in along]
        curves.optima.append(point(best, flops))
    return curves

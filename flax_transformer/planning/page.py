"""What `plan --out` draws: the budgets around the reader's, and loss against size."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from flax_transformer.planning.arithmetic import TABLE_DAYS, TABLE_GPUS, Answer
from flax_transformer.planning.laws import LAWS
from flax_transformer.planning.quantities import format_count
from flax_transformer.planning.question import Question
from flax_transformer.plots.page import Block
from flax_transformer.plots.planning import Point, budget_grid, equal_compute_figure, planning_page

MULTIPLES = (0.01, 0.1, 1, 10, 100)  # of the run's compute: a curve for each
SPAN = 30  # a curve runs from this many times too small to this many times too large

Section = tuple[str, str, Block]  # a heading, an explanation and a figure


def draw_plan(question: Question, answer: Answer, out: Path) -> Path:
    own_days = answer.values["days"] if question.card else None
    question = question if question.card else replace(question, gpu="a100")
    sections = [_budgets(question, answer.gpus, own_days), _equal_compute(question, answer)]
    return planning_page(answer.rows, sections, out)


def _budgets(question: Question, own_gpus: int, own_days: float | None) -> Section:
    explanation = (
        "Each cell gives the optimal parameters, above their training tokens. "
        f"Each GPU: {question.describe_gpu()}."
    )
    gpus, days, own = set(TABLE_GPUS), set(map(float, TABLE_DAYS)), None
    if own_days:
        own = own_gpus, float(f"{own_days:.9g}")  # so that 1.9999999999 days are 2
        gpus = {max(own_gpus * 2**power // 4, 1) for power in range(5)}
        days.add(own[1])
        explanation += " Your budget is marked."
    runs = {(count, time): question.optimum(count, time) for count in gpus for time in days}
    labels = {budget: "\n".join(map(format_count, run)) for budget, run in runs.items()}
    return "Optimal size for each budget", explanation, budget_grid(labels, own)


def _equal_compute(question: Question, answer: Answer) -> Section:
    """A law that predicts no loss borrows the parametric one's, and its own optimum is marked."""
    law = LAWS[question.law_name]
    fitted = law if law.loss else LAWS["parametric"]
    run = answer.run or question.optimum(TABLE_GPUS[3], TABLE_DAYS[3])  # the table's middle

    def point(params: float, flops: float) -> Point:
        assert fitted.loss
        return params, fitted.loss(params, flops / (6 * params))

    sizes = {"This plan": run.params} if answer.run else {}
    if fitted is not law:
        sizes[f"Optimum by the {question.law_name} law"] = law.optimum(run.flops).params
    curves, optima = {}, []
    for multiple in MULTIPLES:
        flops = multiple * run.flops
        best = fitted.optimum(flops).params
        reach = [best / SPAN, best * SPAN, *(sizes.values() if multiple == 1 else ())]
        along = np.geomspace(min(reach), max(reach), 81).tolist()
        curves[f"{flops:.3g} FLOPs"] = [point(params, flops) for params in along]
        optima.append(point(best, flops))
    marks = {name: point(params, run.flops) for name, params in sizes.items()}
    return (
        "Loss against size at equal compute",
        f"Along a curve, a larger model gets fewer tokens. The loss is {fitted.description}.",
        equal_compute_figure(curves, optima, marks),
    )

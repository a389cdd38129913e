import json
import time
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import flax_transformer as ft
from flax_transformer.cli.options import AsJson, with_settings
from flax_transformer.config import SETTINGS, Request, flag
from flax_transformer.devices.cards import CARDS
from flax_transformer.errors import InputError, note, require
from flax_transformer.planning import answers
from flax_transformer.planning.budget import TABLE_DAYS, TABLE_GPUS, Plan, Run, budget_table, solve
from flax_transformer.planning.hardware import Cluster
from flax_transformer.planning.laws import Law
from flax_transformer.planning.quantities import format_count
from flax_transformer.planning.question import Question

if TYPE_CHECKING:
    from flax_transformer.plots.page import Block


@with_settings([*fields(Question), "valid", "train_only", "preset", "config", *SETTINGS])
def command(
    as_json: AsJson = False,
    out: Annotated[Path | None, typer.Option(metavar="PAGE.html", help="Also draw it.")] = None,
    **options: Any,
) -> None:
    """Say how large a model, how many tokens, how long, and whether it will fit."""
    asked = {each.name: options.pop(each.name) for each in fields(Question)}
    if not asked["data"] and (given := [flag(it) for it in options if options[it] is not None]):
        raise InputError(
            f"with {' and '.join(given)}, a corpus is needed too; add --data SRC, "
            "such as --data builtin:en-zh"
        )
    question = Question(**asked)
    chosen_law, cluster = question.chosen_law, question.cluster
    if out is not None:
        require("plotly", "plan --out")
        from flax_transformer.plots.page import check_destination

        check_destination(out)

    plan: Plan | None
    if question.data:
        request = Request.of(question.data, **options)
        plan, rows, values = _plan_corpus(question, request, options["preset"])
    else:
        plan = solve(question)
        rows, values = answers.plan_rows(plan) if plan else [], answers.plan_values(plan)
    text, values = answers.answer(question, rows, values)

    if out is not None:
        from flax_transformer.plots.planning import planning_page

        cluster = cluster or Cluster(CARDS["a100"])
        sections = [_budgets(chosen_law, cluster, plan), _equal_compute(chosen_law, cluster, plan)]
        note(f"wrote {planning_page(rows, sections, out)}")
    print(json.dumps(values) if as_json else text)


def _plan_corpus(
    question: Question, request: Request, preset: str | None
) -> tuple[Plan, answers.Rows, dict[str, Any]]:
    started = time.monotonic()
    ft.tune_process()
    from flax_transformer.planning import forecast

    law, cluster = question.chosen_law, question.cluster
    found = (
        forecast.forecast_on(cluster, request)
        if cluster
        else forecast.forecast_here(request, started)
    )
    work = found.work
    forecast.warn_of_small_corpus(work, law)
    line = forecast.train_command(work.job, preset)
    # On the page, this run stands as the decoder-only model of the same size and FLOPs.
    run = Run(work.params, (found.flops or work.epoch_flops) / (6 * work.params))
    plan = Plan(law, run, cluster, optimal=False)
    return plan, forecast.forecast_rows(found, law, line), forecast.forecast_values(found, line)


def _budgets(law: Law, cluster: Cluster, plan: Plan | None) -> tuple[str, str, "Block"]:
    """The budgets around the plan's own, if it has one."""
    from flax_transformer.plots.planning import budget_grid

    explanation = (
        "Each cell gives the optimal parameters, above their training tokens. "
        f"Each GPU: {answers.describe_gpu(cluster)}."
    )
    gpus, days, own = set(TABLE_GPUS), set(map(float, TABLE_DAYS)), None
    if plan and plan.cluster and plan.days:
        own = plan.cluster.count, float(f"{plan.days:.9g}")  # so that 1.9999999999 days are 2
        gpus = {max(plan.cluster.count * 2**power // 4, 1) for power in range(5)}
        days.add(own[1])
        explanation += " Your budget is marked."
    labels = {}
    for count in gpus:
        for duration in days:
            params, tokens = law.optimum(replace(cluster, count=count).flops_a_day * duration)
            labels[count, duration] = f"{format_count(params)}\n{format_count(tokens)}"
    return "Optimal size for each budget", explanation, budget_grid(labels, own)


def _equal_compute(law: Law, cluster: Cluster, plan: Plan | None) -> tuple[str, str, "Block"]:
    from flax_transformer.planning.curves import equal_compute_curves
    from flax_transformer.plots.planning import equal_compute_figure

    table = budget_table(law, cluster)
    middle = table[len(table) // 2][len(TABLE_DAYS) // 2]
    curves = equal_compute_curves(law, plan.run if plan else middle, mark_run=plan is not None)
    return (
        "Loss against size at equal compute",
        "Along a curve, a larger model gets fewer tokens. The loss is "
        f"{curves.fitted_by.description}.",
        equal_compute_figure(curves.points, curves.optima, curves.marks),
    )

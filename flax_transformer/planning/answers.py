"""A plan in words, for the terminal and the page, and as plain values for JSON."""

from dataclasses import asdict
from typing import Any

from flax_transformer.planning.budget import TABLE_DAYS, TABLE_GPUS, Plan, Run, budget_table
from flax_transformer.planning.hardware import Cluster
from flax_transformer.planning.laws import CAVEAT
from flax_transformer.planning.quantities import DAY, format_bytes, format_count, format_duration
from flax_transformer.planning.question import Question

Rows = list[tuple[str, str]]


def plan_rows(plan: Plan) -> Rows:
    run = plan.run
    ratio = f"{run.tokens / run.params:,.1f} a parameter"
    rows = [
        ("Parameters", format_count(run.params)),
        (
            "Tokens",
            f"{format_count(run.tokens)} ({ratio}{', the optimum' if plan.optimal else ''})",
        ),
        ("FLOPs", f"{run.flops:.4g}"),
    ]
    if plan.loss is not None:
        rows.append(("Loss", f"{plan.loss:.3f}"))
    if plan.cluster and plan.days:
        time = format_duration(plan.days * DAY)
        rows.append(("Time", time if plan.days >= 1 else f"{plan.days:.3g} days ({time})"))
        rows.append(("Hardware", describe_cluster(plan.cluster)))
    rows.append(("Memory", _describe_memory(plan)))
    if plan.replaces:
        before, after = (r.lifetime_flops(plan.inference_tokens) for r in (plan.replaces, run))
        serving = f"to train and then serve {format_count(plan.inference_tokens)} tokens"
        rows.append(("Instead of", f"{_describe_run(plan.replaces)}, which reach the same loss"))
        rows.append(("In all", f"{after:.4g} FLOPs {serving}, {1 - after / before:.1%} fewer"))
    elif not plan.optimal:
        wanted = format_count(plan.optimal_tokens)
        times = run.tokens / plan.optimal_tokens
        rows.append(("For this size", f"{wanted} tokens are optimal; this is {times:.3g}× that"))
        rows.append(("For these FLOPs", f"{_describe_run(plan.optimum)} are optimal"))
    return rows


def plan_values(plan: Plan | None) -> dict[str, Any]:
    if plan is None:
        return dict.fromkeys(("params", "tokens", "flops", "days"))
    values: dict[str, Any] = _run_values(plan.run) | {
        "days": plan.days,
        "loss": plan.loss,
        "optimal_tokens": round(plan.optimal_tokens),
        "times_optimal_tokens": plan.run.tokens / plan.optimal_tokens,
        "optimum_at_equal_flops": _run_values(plan.optimum),
        "state_bytes": round(plan.state_bytes),
        "least_gpus": plan.least_gpus,
    }
    if hired := plan.cluster:
        values |= {"gpus": hired.count, "gpu": asdict(hired.gpu), "efficiency": hired.efficiency}
    if plan.replaces:
        served = plan.inference_tokens
        values |= {"inference_tokens": served, "lifetime_flops": plan.run.lifetime_flops(served)}
        values["instead_of"] = _run_values(plan.replaces)
        values["instead_of"]["lifetime_flops"] = plan.replaces.lifetime_flops(served)
    return values


def answer(question: Question, rows: Rows, values: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The text and the JSON: a plan's rows and values, its law, and the table if that was asked."""
    law, cluster = question.chosen_law, question.cluster
    rows += [("Law", f"{law.name}: {law.description}"), ("", CAVEAT)]
    values |= {"law": law.name, "law_description": law.description, "caveat": CAVEAT}
    width = max(len(label) for label, _ in rows)
    lines = [f"{label:<{width}}  {text}" for label, text in rows]
    if question.table and cluster:
        cells, entries = [["GPUs", *(f"{days} day{'s' * (days > 1)}" for days in TABLE_DAYS)]], []
        for gpus, runs in zip(TABLE_GPUS, budget_table(law, cluster), strict=True):
            cells.append([f"{gpus:,}", *(format_count(run.params) for run in runs)])
            for days, run in zip(TABLE_DAYS, runs, strict=True):
                entries.append({"gpus": gpus, "days": days, **_run_values(run)})
        table = ["".join(cell.rjust(9) for cell in row) for row in cells]
        lines = [f"Optimal parameters on {describe_gpu(cluster)}", "", *table, "", *lines]
        values |= {"gpu": asdict(cluster.gpu), "efficiency": cluster.efficiency, "table": entries}
    return "\n".join(lines), values


def describe_cluster(cluster: Cluster) -> str:
    return f"{cluster.count:,} × {describe_gpu(cluster)}"


def describe_gpu(cluster: Cluster) -> str:
    gpu = cluster.gpu
    precision = "dense bf16" if gpu.bf16 else "float32"
    peak = f"{gpu.peak_tflops:,g} TFLOP/s ({precision})"
    return f"{gpu.name} at {100 * cluster.efficiency:g}% of {peak}"


def _describe_memory(plan: Plan) -> str:
    text = f"{format_bytes(plan.state_bytes)} of weights, gradients and Adam's moments"
    if plan.cluster is None or plan.least_gpus is None:
        return f"{text}, plus activations"
    each = f"{plan.cluster.gpu.memory_gb:g} GB"
    if plan.least_gpus == 1:
        return f"{text}: fits one GPU's {each}, before activations"
    verdict = (
        "fits if sharded over" if plan.least_gpus <= plan.cluster.count else "does not fit; needs"
    )
    return f"{text}: {verdict} at least {plan.least_gpus:,} GPUs of {each}"


def _describe_run(run: Run) -> str:
    return f"{format_count(run.params)} parameters on {format_count(run.tokens)} tokens"


def _run_values(run: Run) -> dict[str, Any]:
    return {"params": round(run.params), "tokens": round(run.tokens), "flops": run.flops}

"""Solve 6·N·D = GPUs × peak × efficiency × time for whatever the question leaves open."""

import math
from dataclasses import dataclass, field
from typing import Any

from flax_transformer.config import STATE_BYTES
from flax_transformer.errors import InputError
from flax_transformer.planning.laws import LAWS, Run
from flax_transformer.planning.quantities import DAY, format_bytes, format_count, format_duration
from flax_transformer.planning.question import Question

TABLE_GPUS = (128, 256, 512, 1024, 2048, 4096)
TABLE_DAYS = (1, 2, 4, 8, 16, 32, 64)


@dataclass
class Answer:
    """Rows of text for the terminal and the page, and the same as plain values for JSON."""

    run: Run | None = None
    gpus: int = 1
    rows: list[tuple[str, str]] = field(default_factory=list)
    values: dict[str, Any] = field(default_factory=dict)

    def add(self, label: str, text: str, **values: Any) -> None:
        self.rows.append((label, text))
        self.values |= values


def solve(question: Question) -> Answer:
    law, served = LAWS[question.law_name], question.inference_tokens
    params, tokens, days = question.params, question.tokens, question.days
    # A duration is a budget, unless a model is given and the number of GPUs is what is asked.
    asks_gpus = bool(days and not question.gpus and (params or tokens or question.loss))
    budget = question.flops_a_day(question.gpus or 1) * days if days and not asks_gpus else None

    if params and tokens:
        run = Run(params, tokens)
    elif params:
        run = Run(params, budget / (6 * params) if budget else law.tokens_for(params))
    elif tokens:
        run = Run(budget / (6 * tokens) if budget else law.params_for(tokens), tokens)
    elif budget:
        run = law.optimum(budget)
    elif question.loss and law.loss:
        run = law.loss.cheapest(question.loss)
    else:  # only the table is asked for
        return Answer(values=dict.fromkeys(("params", "tokens", "flops", "days")))
    unserved = run
    if served and law.loss and min(run) >= 1:
        run = law.loss.cheapest(law.loss(*run), served)
    if min(run) < 1:
        names = "params", "tokens", "loss", "inference_tokens", "gpus", "peak_tflops", "days"
        given = ", ".join(question.given(*names))
        raise InputError(f"that leaves less than one parameter or one token; check {given}")

    is_optimal = not served and sum(map(bool, (params, tokens, budget))) < 2
    answer = _describe_run(question, run, is_optimal)
    _add_hardware(answer, question, run, days if asks_gpus else None)
    if served:
        before, after = unserved.lifetime_flops(served), run.lifetime_flops(served)
        replaced = _values(unserved) | {"lifetime_flops": before}
        answer.add("Instead of", f"{_words(unserved)}, at the same loss", instead_of=replaced)
        total = f"{after:.4g} FLOPs to train and then serve {format_count(served)} tokens"
        saving = f"{total}, {1 - after / before:.1%} fewer"
        answer.add("In all", saving, inference_tokens=served, lifetime_flops=after)
    return answer


def budget_table(question: Question) -> tuple[str, list[dict[str, Any]]]:
    """The optimal size for each of `TABLE_GPUS` and `TABLE_DAYS`, as text and as values."""
    cells, values = [["GPUs", *(f"{days} day{'s' if days > 1 else ''}" for days in TABLE_DAYS)]], []
    for gpus in TABLE_GPUS:
        runs = {days: question.optimum(gpus, days) for days in TABLE_DAYS}
        cells.append([f"{gpus:,}", *(format_count(run.params) for run in runs.values())])
        values += [{"gpus": gpus, "days": days, **_values(run)} for days, run in runs.items()]
    lines = ["".join(cell.rjust(9) for cell in row) for row in cells]
    return "\n".join([f"Optimal parameters on {question.describe_gpu()}", "", *lines]), values


def _describe_run(question: Question, run: Run, is_optimal: bool) -> Answer:
    law = LAWS[question.law_name]
    wanted, optimum = law.tokens_for(run.params), law.optimum(run.flops)
    values = _values(run) | {
        "days": None,
        "loss": law.loss(*run) if law.loss else None,
        "optimal_tokens": round(wanted),
        "times_optimal_tokens": run.tokens / wanted,
        "optimum_at_equal_flops": _values(optimum),
    }
    answer = Answer(run, question.gpus or 1, values=values)
    ratio = f"{run.tokens / run.params:,.1f} a parameter{', the optimum' if is_optimal else ''}"
    answer.add("Parameters", format_count(run.params))
    answer.add("Tokens", f"{format_count(run.tokens)} ({ratio})")
    answer.add("FLOPs", f"{run.flops:.4g}")
    if law.loss:
        answer.add("Loss", f"{values['loss']:.3f}")
    if not is_optimal and not question.inference_tokens:
        times = f"this is {run.tokens / wanted:.3g}× that"
        answer.add("For this size", f"{format_count(wanted)} tokens are optimal; {times}")
        answer.add("For these FLOPs", f"{_words(optimum)} are optimal")
    return answer


def _add_hardware(answer: Answer, question: Question, run: Run, deadline: float | None) -> None:
    """The time and the memory. With a `deadline` in days, find the GPUs that meet it."""
    state = STATE_BYTES * run.params
    each = question.card.memory_gb if question.card else None
    least = math.ceil(state / (each * 1e9)) if each else None
    if deadline:
        answer.gpus = max(math.ceil(run.flops / (question.flops_a_day(1) * deadline)), least or 1)
    if question.card:
        days = run.flops / question.flops_a_day(answer.gpus)
        time = format_duration(days * DAY)
        answer.add("Time", time if days >= 1 else f"{days:.3g} days ({time})", days=days)
        answer.add("Hardware", f"{answer.gpus:,} × {question.describe_gpu()}", gpus=answer.gpus)

    if least is None:
        verdict = ", plus activations"
    elif least == 1:
        verdict = f": fits one GPU's {each:g} GB, before activations"
    else:
        fits = "fits if sharded over" if least <= answer.gpus else "does not fit; needs"
        verdict = f": {fits} at least {least:,} GPUs of {each:g} GB"
    memory = f"{format_bytes(state)} of weights, gradients and Adam's moments{verdict}"
    answer.add("Memory", memory, state_bytes=round(state), least_gpus=least)


def _words(run: Run) -> str:
    return f"{format_count(run.params)} parameters on {format_count(run.tokens)} tokens"


def _values(run: Run) -> dict[str, Any]:
    return {"params": round(run.params), "tokens": round(run.tokens), "flops": run.flops}

import json
import time
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

import flax_transformer as ft
from flax_transformer.cli.options import AsJson, with_settings
from flax_transformer.config import SETTINGS, Request, flag
from flax_transformer.errors import InputError, note, require
from flax_transformer.planning.arithmetic import budget_table, solve
from flax_transformer.planning.laws import CAVEAT, LAWS
from flax_transformer.planning.question import Question


@with_settings([*fields(Question), "valid", "train_only", "preset", "config", *SETTINGS])
def command(
    as_json: AsJson = False,
    out: Annotated[Path | None, typer.Option(metavar="PAGE.html", help="Also draw it.")] = None,
    **options: Any,
) -> None:
    """Say how large a model, how many tokens, how long, and whether it will fit."""
    started = time.monotonic()
    asked = {each.name: options.pop(each.name) for each in fields(Question)}
    if not asked["data"] and (given := [flag(it) for it in options if options[it] is not None]):
        raise InputError(
            f"with {' and '.join(given)}, a corpus is needed too; add --data SRC, "
            "such as --data builtin:en-zh"
        )
    question = Question(**asked)
    if out:
        require("plotly", "plan --out")
        from flax_transformer.planning.page import draw_plan
        from flax_transformer.plots.page import check_destination

        check_destination(out)

    if question.data:
        request = Request.of(question.data, **options)
        ft.tune_process()
        from flax_transformer.planning.forecast import forecast

        answer = forecast(question, request, options["preset"], started)
    else:
        answer = solve(question)
    name, description = question.law_name, LAWS[question.law_name].description
    answer.add("Law", f"{name}: {description}", law=name, law_description=description)
    answer.add("", CAVEAT, caveat=CAVEAT)
    if question.card:
        answer.values |= {"gpu": question.card._asdict(), "efficiency": question.share_of_peak}

    width = max(len(label) for label, _ in answer.rows)
    text = "\n".join(f"{label:<{width}}  {words}" for label, words in answer.rows)
    if question.table:
        table, answer.values["table"] = budget_table(question)
        text = f"{table}\n\n{text}"
    if out:
        note(f"wrote {draw_plan(question, answer, out)}")
    print(json.dumps(answer.values) if as_json else text)

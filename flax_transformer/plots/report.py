"""The page for one or more runs: a summary, curves, validations, samples and settings."""

import re
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flax_transformer.plots.curves import Rows, column, spread, training_figure
from flax_transformer.plots.page import Block, Html, heading, table, tag, verdict, write_page

MAX_ROWS = 24  # in a list of validations, or of one sample's translations
NOISE = 0.01  # a loss within this share of its lowest has not risen
ABSENT = "–"
COLUMNS = {
    "step": ("Step", ",.0f"),
    "loss": ("Training loss", ".3f"),
    "valid_loss": ("Validation loss", ".3f"),
    "bleu": ("BLEU", ".1f"),
    "chrf": ("chrF", ".1f"),
}


class RunHistory(NamedTuple):
    name: str
    settings: Mapping[str, Any]
    metrics: Rows
    parameters: int | None = None
    score: Mapping[str, Any] | None = None  # of the kept weights


def report_page(runs: Sequence[RunHistory], path: str | Path) -> Path:
    blocks: list[Block] = [_summary(runs)]
    if any(run.metrics for run in runs):
        blocks.append(training_figure({run.name: run.metrics for run in runs}))
    else:
        blocks.append("No training steps are recorded: the run was imported, or has just begun.")
    for run in runs:
        if validations := _validations(run.metrics):
            title = f"Validations of {run.name}" if len(runs) > 1 else "Validations"
            blocks += [heading(title), _overfitting(validations), _listed(validations)]
            blocks.append(
                "The training loss is the mean since the validation before, and includes dropout "
                "and label smoothing. BLEU and chrF are those of greedy search."
            )
            blocks += _each_set(validations)
    if samples := _samples(runs):
        note = "Each version of a few validation sentences, with what changed marked."
        blocks += [heading("Sample translations"), note, *samples]
    blocks += [heading("Settings"), *_settings(runs)]
    title = f"Training report: {runs[0].name}" if len(runs) == 1 else f"{len(runs)} training runs"
    return write_page(path, title, blocks)


def _summary(runs: Sequence[RunHistory]) -> Html:
    def facts(run: RunHistory) -> dict[str, str]:
        last, score = run.metrics[-1] if run.metrics else {}, run.score or {}
        return {
            "BLEU of the kept weights": _number(score.get("bleu"), ".1f"),
            "chrF of the kept weights": _number(score.get("chrf"), ".1f"),
            "Search of those scores": score.get("search", ABSENT),
            "Step of the kept weights": _number(score.get("step"), ",.0f"),
            "Last training loss": _number(last.get("loss"), ".3f"),
            "Parameters": _number(run.parameters, ","),
            "Steps": _number(last.get("step"), ",.0f"),
            "Minutes": _number(last.get("seconds", np.nan) / 60, ",.1f"),
            "Pairs seen": _number(last.get("pairs"), ",.0f"),
            "Tokens seen": _number(last.get("tokens"), ",.0f"),
        }

    columns = [facts(run) for run in runs]
    rows = [[title, *(each[title] for each in columns)] for title in columns[0]]
    return table(["", *(tag("bdi", run.name) for run in runs)], rows, "numbers")


def _number(value: float | None, form: str) -> str:
    return ABSENT if value is None or not np.isfinite(value) else format(value, form)


def _validations(metrics: Rows) -> Rows:
    """The rows that hold a validation, with the mean training loss since the one before."""
    validations, since = [], []
    for row in metrics:
        if row.get("step") != 0:  # a fine-tuning is validated before it has trained
            since.append(row)
        if "valid_loss" in row:
            loss = column(since, "loss").mean() if since else None
            validations.append({**row, "loss": loss})
            since = []
    return validations


def _overfitting(validations: Rows) -> Block:
    valid, training = column(validations, "valid_loss"), column(validations, "loss")
    if len(valid) < 2:
        return "One validation is too few to tell whether the run overfitted."
    if np.isnan([valid[-1], training[-1]]).any():
        return verdict(False, "Training diverged: the loss is not finite. Lower --lr.")
    lowest = int(np.nanargmin(valid))
    if valid[-1] <= (1 + NOISE) * valid[lowest]:
        how = "at" if lowest == len(valid) - 1 else f"within {NOISE:.0%} of"
        return verdict(True, f"No sign of overfitting: the validation loss ends {how} its lowest.")
    rise = (
        f"the validation loss rose from {valid[lowest]:.3f} at step "
        f"{validations[lowest]['step']:,} to {valid[-1]:.3f}"
    )
    if training[-1] > (1 + NOISE) * np.nanmin(training):
        return verdict(False, f"Training was unstable: {rise}, and the training loss rose too.")
    remedy = "More pairs, more --dropout or a shorter run would help."
    return verdict(False, f"The run overfitted: {rise}, and the training loss did not. {remedy}")


def _listed(validations: Rows) -> Html:
    """A long list is thinned, but keeps the lowest loss and the kept weights."""
    kept = max((i for i, row in enumerate(validations) if row.get("best")), default=-1)
    lowest = np.argsort(column(validations, "valid_loss"))[0]
    shown = {*spread(np.arange(len(validations)), MAX_ROWS), lowest, kept} - {-1}
    columns = {key: each for key, each in COLUMNS.items() if key in validations[0]}
    rows = []
    for index in sorted(shown):
        step, *scores = (
            _number(validations[index].get(k), form) for k, (_, form) in columns.items()
        )
        rows.append([tag("mark", f"{step} kept") if index == kept else step, *scores])
    return table([title for title, _ in columns.values()], rows, "numbers")


def _each_set(validations: Rows) -> list[Block]:
    """With several validation sets, a row also has keys such as `bleu/en:de`."""
    sets: dict[str, list[dict[str, Any]]] = {}
    for row in validations:
        for name in (key.removeprefix("bleu/") for key in row if key.startswith("bleu/")):
            own = {key: row.get(f"{key}/{name}") for key in ("valid_loss", "bleu", "chrf")}
            sets.setdefault(name, []).append(own | {"step": row["step"], "best": row.get("best")})
    if not sets:
        return []
    lists = (tag("div", tag("h3", name), _listed(rows)) for name, rows in sets.items())
    note = "Those scores are the means over these sets. The best mean chooses the weights."
    return [note, tag("div", *lists, class_="cards")]


def _samples(runs: Sequence[RunHistory]) -> list[Html]:
    blocks = []
    for run in runs:
        versions: dict[tuple[str, str, str], list[tuple[int, str]]] = {}
        for row in run.metrics:
            for sample in row.get("samples") or ():
                card = sample.get("set", "source"), sample["source"], sample["reference"]
                seen = versions.setdefault(card, [])
                if not seen or seen[-1][1] != sample["translation"]:
                    seen.append((row["step"], sample["translation"]))
        if versions:
            cards = (_card(*card, seen) for card, seen in versions.items())
            blocks += [tag("h3", run.name)] if len(runs) > 1 else []
            blocks.append(tag("div", *cards, class_="cards"))
    return blocks


def _card(label: str, source: str, reference: str, versions: Sequence[tuple[int, str]]) -> Html:
    shown = [versions[i] for i in spread(np.arange(len(versions)), MAX_ROWS)]
    rows: list[list[str]] = [[label, tag("b", source)]]
    for (step, text), (_, before) in zip(shown, [shown[0], *shown], strict=False):
        rows.append([f"step {step:,}", _mark_changes(before, text) if text else tag("i", "empty")])
    return table((), [*rows, ["reference", tag("b", reference)]], "sentences")


def _mark_changes(before: str, after: str) -> Html:
    # Chinese and Japanese are compared character by character, and spaced scripts by word.
    old, new = (re.findall(r"[^\s\u2e80-\uffef]+|.", text, re.S) for text in (before, after))
    parts = []
    for change, _, _, start, end in SequenceMatcher(None, old, new).get_opcodes():
        if text := "".join(new[start:end]):
            parts.append(text if change == "equal" else tag("mark", text))
    return tag("span", *parts)


def _settings(runs: Sequence[RunHistory]) -> list[Html]:
    names = dict.fromkeys(name for run in runs for name in run.settings)
    rows = [[name, *(_setting(run.settings.get(name)) for run in runs)] for name in names]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    shared = [row[:2] for row in rows if row not in differing and row[1] != ABSENT]
    common = table((), shared)
    if not differing:
        return [common]
    header = ["Where the runs differ", *(tag("bdi", run.name) for run in runs)]
    return [table(header, differing), tag("h3", "The same in every run"), common]


def _setting(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_setting, value)) or ABSENT
    if isinstance(value, bool):
        return str(value).lower()
    return ABSENT if value is None else f"{value:g}" if isinstance(value, float) else str(value)

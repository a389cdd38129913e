"""The page for one or more runs: a summary, the curves, sample translations and the settings."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flax_transformer.plots.curves import (
    Rows,
    Series,
    column,
    set_names,
    sets_figure,
    spread,
    training_figure,
)
from flax_transformer.plots.page import Block, Html, heading, table, tag, write_page

MOST_VERSIONS = 24  # of one sample's translation
ABSENT = "–"


class RunHistory(NamedTuple):
    name: str
    settings: Mapping[str, Any]
    metrics: Rows
    parameters: int | None = None
    score: Mapping[str, Any] | None = None  # of the kept weights


def report_page(runs: Sequence[RunHistory], path: str | Path) -> Path:
    runs = _named_apart(runs)
    blocks: list[Block] = [_summary(runs)]
    if any(run.metrics for run in runs):
        blocks.append(training_figure({run.name: run.metrics for run in runs}))
    else:
        blocks.append("No training steps are recorded: the run was imported, or has just begun.")
    if sets := [row for run in runs for row in _set_rows(run, named=len(runs) > 1)]:
        blocks += [
            heading("Validation sets"),
            "The scores above are the means over these sets. The best mean chooses the weights.",
            table(
                ["", "BLEU of the kept weights", "Best BLEU", "Last BLEU", "Last loss"],
                sets,
                "numbers",
            ),
            sets_figure({run.name: run.metrics for run in runs}),
        ]
    if samples := _samples(runs):
        blocks += [
            heading("Sample translations"),
            "Validation sentences, at the evaluations that changed them. What is new is marked.",
            *samples,
        ]
    blocks += [heading("Settings"), *_settings(runs)]
    title = f"Training report: {runs[0].name}" if len(runs) == 1 else f"{len(runs)} training runs"
    return write_page(path, title, blocks)


def _named_apart(runs: Sequence[RunHistory]) -> list[RunHistory]:
    counts = Counter(run.name for run in runs)
    return [
        run._replace(name=f"{run.name} ({number})") if counts[run.name] > 1 else run
        for number, run in enumerate(runs, 1)
    ]


def _summary(runs: Sequence[RunHistory]) -> Html:
    def show(values: Series, form: str, pick: Callable[[Series], Any] = max) -> str:
        known = values[np.isfinite(values)]
        return format(pick(known), form) if len(known) else ABSENT

    def facts(run: RunHistory) -> dict[str, str]:
        last = run.metrics[-1:]
        validated = [row for row in run.metrics if "valid_loss" in row or "bleu" in row]
        score = [run.score] if run.score else []
        return {
            "BLEU of the kept weights": show(column(score, "bleu"), ".1f"),
            "chrF of the kept weights": show(column(score, "chrf"), ".1f"),
            "Search of those scores": run.score["search"] if run.score else ABSENT,
            "Step of the kept weights": show(column(score, "step"), ",.0f"),
            "Best greedy BLEU on the way": show(column(validated, "bleu"), ".1f"),
            "Best validation loss": show(column(validated, "valid_loss"), ".3f", min),
            "Last training loss": show(column(last, "loss"), ".3f"),
            "Parameters": f"{run.parameters:,}" if run.parameters else ABSENT,
            "Steps": show(column(last, "step"), ",.0f"),
            "Minutes": show(column(last, "seconds") / 60, ",.1f"),
            "Pairs seen": show(column(last, "pairs"), ",.0f"),
            "Tokens seen": show(column(last, "tokens"), ",.0f"),
        }

    columns = [facts(run) for run in runs]
    rows = [[title, *(each[title] for each in columns)] for title in columns[0]]
    return table(["", *(run.name for run in runs)], rows, "numbers")


def _set_rows(run: RunHistory, named: bool) -> list[list[str]]:
    table_rows = []
    for name in set_names(run.metrics):
        rows = [row for row in run.metrics if f"bleu/{name}" in row]
        bleu, loss = column(rows, f"bleu/{name}"), column(rows, f"valid_loss/{name}")
        kept = max((i for i, row in enumerate(rows) if row.get("best")), default=-1)
        scores = [f"{it:.1f}" for it in (bleu[kept], bleu.max(), bleu[-1])]
        table_rows.append([f"{run.name}: " * named + name, *scores, f"{loss[-1]:.3f}"])
    return table_rows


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
    shown = [versions[i] for i in spread(np.arange(len(versions)), MOST_VERSIONS)]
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
    half = (len(shared) + 1) // 2
    common = tag("div", table((), shared[:half]), table((), shared[half:]), class_="cards")
    if not differing:
        return [common]
    differences = table(["Where the runs differ", *(run.name for run in runs)], differing)
    return [differences, tag("h3", "The same in every run"), common]


def _setting(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_setting, value)) or ABSENT
    if isinstance(value, bool):
        return str(value).lower()
    return ABSENT if value is None else f"{value:g}" if isinstance(value, float) else str(value)

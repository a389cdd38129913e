"""`score.json`: how well the kept weights translate the validation pairs."""

from contextlib import suppress
from pathlib import Path
from typing import TypedDict, cast

from flax_transformer.errors import InputError
from flax_transformer.runs import files, migrate
from flax_transformer.runs.metrics import Row, read_metrics


class Score(TypedDict):
    bleu: float
    chrf: float
    pairs: int | None
    step: int
    search: str  # such as "beam 4"


def write_score(run: Path, score: Score) -> None:
    files.write_json(run / files.SCORE, score)


def has_score(run: Path) -> bool:
    return (run / files.SCORE).is_file()


def final_score(run: str | Path) -> Score | None:
    """The score that the run ended with. One that has not ended has that of a greedy validation."""
    run = files.find_run(run)
    with suppress(InputError):
        table = files.read_json(run / files.SCORE)[0]
        files.check_keys(table, Score.__annotations__, run / files.SCORE)
        return cast(Score, table)
    kept = [row for row in read_history(run) if row.get("best")]
    if not kept:
        return None
    bleu, chrf, step = kept[-1]["bleu"], kept[-1].get("chrf", float("nan")), kept[-1]["step"]
    return Score(bleu=bleu, chrf=chrf, pairs=None, step=step, search="greedy")


def read_history(run: str | Path) -> list[Row]:
    """The metrics, in which each validation says whether its weights were kept."""
    return migrate.mark_best(read_metrics(run))

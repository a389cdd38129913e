"""What each default is worth: validation scores with one choice undone, over several seeds.

    python -m benchmarks.recipe train.en,train.de valid.en,valid.de --epochs 3 --out runs/recipe

All runs see the same tokens. A choice that the defaults do not make for this corpus and budget is
left out. The same command continues where it was stopped.
"""

import argparse
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import flax_transformer as ft
from benchmarks.harness import table
from flax_transformer import runs
from flax_transformer.config import CLASSIC_FORM, LENGTH_PENALTY, DataConfig
from flax_transformer.data.corpus import open_corpus
from flax_transformer.errors import InputError
from flax_transformer.text.bleu import Evaluation

DEFAULTS = "defaults"
UNDONE: dict[str, dict[str, Any]] = {
    "classic layers": CLASSIC_FORM,
    "no concatenation": {"concatenation": 0.0},
    "kept by BLEU": {"keep_by": "bleu"},
}


def measure(
    data: str, valid: str, out: Path, seeds: int, **settings: Any
) -> dict[str, list[Evaluation]]:
    """Each row's scores, seed by seed."""
    pairs = list(open_corpus([valid], DataConfig(), held_out=True))
    scores = defaultdict(list)

    def train(name: str, seed: int) -> Path:
        run = out / f"{name}-{seed}".replace(" ", "-")
        chosen = settings | UNDONE.get(name, {})
        return ft.train(data, run, valid=valid, seed=seed, resume=run.exists(), **chosen)

    for seed in range(seeds):
        run = train(DEFAULTS, seed)
        translator, used = ft.load(run), runs.read_settings(run)
        scores[DEFAULTS].append(translator.evaluate(pairs))
        unfitted = translator.evaluate(pairs, length_penalty=LENGTH_PENALTY)
        scores["length penalty not fitted"].append(unfitted)
        for name, undone in UNDONE.items():
            if undone.items() - used.items():
                scores[name].append(ft.load(train(name, seed)).evaluate(pairs))
    return scores


def report(scores: Mapping[str, Sequence[Evaluation]]) -> str:
    def cells(name: str, metric: str) -> list[str]:
        found, usual = ([getattr(it, metric) for it in scores[row]] for row in (name, DEFAULTS))
        change = f"{fmean(found) - fmean(usual):+.1f}"
        return [", ".join(f"{it:.1f}" for it in found), "" if name == DEFAULTS else change]

    rows = [[name, *cells(name, "bleu"), *cells(name, "chrf")] for name in scores]
    return table(["recipe", "BLEU by seed", "mean change", "chrF by seed", "mean change"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", help="the training pairs, as --data takes them")
    parser.add_argument("valid", help="the pairs to validate and score on")
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the runs")
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    ft.tune_process()
    try:
        print(report(measure(**vars(given))))
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()

"""What `clean` keeps and drops of a corpus in which synthetic noise was planted.

    python -m benchmarks.cleaning SRC --foreign OTHER [--noise 0.4] [--kinds misaligned ...]
    python -m benchmarks.cleaning --scale 100000 1000000

The sources of OTHER, a corpus in a third language, stand in for targets in a wrong language.
With `--noise 0` it gives the share that is dropped of the corpus as it is. Exact duplicates in
SRC are left out first. The time is also given as a multiple of that of tokenizing.
`--save FOLDER` writes `noisy.jsonl` and its unspoilt pairs, `good.jsonl`, to train on.
`--scale` gives the time and memory for synthetic corpora of those sizes.
"""

import argparse
import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.corpus_scale import run, write_corpus
from flax_transformer.data import read_pairs, train_tokenizer
from flax_transformer.data.cleaning.files import clean
from flax_transformer.data.summary import Pair

KINDS = ["misaligned", "shifted", "wrong language", "swapped", "copy", "cut short", "repeated"]


def halved(text: str) -> str:
    words = text.split()
    return " ".join(words[: len(words) // 2]) if len(words) > 1 else text[: (len(text) + 1) // 2]


def plant(
    pairs: Sequence[Pair], foreign: Sequence[str], share: float, kinds: Sequence[str], seed: int
) -> list[tuple[str, Pair]]:
    """The pairs, each with its kind, after `share` of them have been spoilt."""
    chance = random.Random(seed)
    boilerplate = [target for _, target in chance.sample(pairs, 3)]
    spoilers: dict[str, Callable[[int, str, str], Pair]] = {
        "misaligned": lambda at, source, target: (source, chance.choice(pairs)[1]),
        "shifted": lambda at, source, target: (source, pairs[at - 1][1]),
        "wrong language": lambda at, source, target: (source, foreign[at % len(foreign)]),
        "swapped": lambda at, source, target: (target, source),
        "copy": lambda at, source, target: (source, source),
        "cut short": lambda at, source, target: (source, halved(target)),
        "repeated": lambda at, source, target: (source, chance.choice(boilerplate)),
    }
    true_pairs, planted = set(pairs), []
    for at, pair in enumerate(pairs):
        kind = chance.choice(kinds) if chance.random() < share else "clean"
        spoilt = pair if kind == "clean" else spoilers[kind](at, *pair)
        planted.append(("clean", pair) if spoilt in true_pairs else (kind, spoilt))
    return planted


def measure(planted: Sequence[tuple[str, Pair]]) -> dict[str, float]:
    """The percentage of each kind that is dropped."""
    pairs = [pair for _, pair in planted]
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "clean.jsonl")
        started = time.process_time()
        clean(pairs, out=out)
        seconds = time.process_time() - started
        kept = {tuple(json.loads(line)) for line in out.read_bytes().splitlines()}
    started = time.process_time()
    train_tokenizer(pairs).encode([text for pair in pairs for text in pair])
    tokenizing = time.process_time() - started
    totals = Counter(kind for kind, _ in planted)
    dropped = Counter(kind for kind, pair in planted if pair not in kept)
    figures = {kind: round(100 * dropped[kind] / totals[kind], 1) for kind in sorted(totals)}
    return figures | {
        "cpu seconds": round(seconds, 1),
        "x tokenizing": round(seconds / tokenizing, 1),
    }


def save(planted: Sequence[tuple[str, Pair]], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, kinds in ("noisy", ["clean", *KINDS]), ("good", ["clean"]):
        lines = [f"{json.dumps(pair)}\n" for kind, pair in planted if kind in kinds]
        (folder / f"{name}.jsonl").write_text("".join(lines))


def scale(pairs: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        corpus, out = Path(name, "synthetic.tsv"), Path(name, "clean.tsv")
        write_corpus(corpus, pairs)
        figures = run(
            ["-m", "flax_transformer", "clean", corpus, "--out", out], Path(name, "cache")
        )
        return {"pairs": pairs, **figures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", metavar="SRC", nargs="?")
    parser.add_argument("--foreign", metavar="OTHER")
    parser.add_argument("--noise", type=float, nargs="+", default=[0, 0.1, 0.4])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path, metavar="FOLDER")
    parser.add_argument("--scale", type=int, nargs="+", metavar="PAIRS")
    arguments = parser.parse_args()
    if arguments.scale:
        print(*(json.dumps(scale(pairs)) for pairs in arguments.scale), sep="\n")
        return
    if not (arguments.source and arguments.foreign):
        parser.error("give SRC and --foreign, or else --scale")

    pairs = read_pairs(arguments.source, drop_duplicates=True, keep_copies=True)
    foreign = [source for source, _ in read_pairs(arguments.foreign)]
    for share in arguments.noise:
        planted = plant(pairs, foreign, share, arguments.kinds, arguments.seed)
        if arguments.save:
            save(planted, arguments.save)
        print(json.dumps({"noise": share, "pairs": len(pairs), "dropped %": measure(planted)}))


if __name__ == "__main__":
    main()

"""Time and memory from `train.py` to its first step, on ever larger synthetic corpora.

    python benchmarks/corpus_scale.py [--pairs 200000 2000000] [--out FILE.json]

Each size runs twice, first with an empty cache. Memory is that of the whole `--steps 1` command,
with the validation and the save after the step. It exits with 1 if a goal is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

TRAIN = Path(__file__).parents[1] / "train.py"
WORDS = 50_000  # in each language, used as often as Zipf's law says
MEAN_WORDS = 20  # in a sentence, as in news text
CHUNK = 10_000

MOST_SECONDS = 300
MOST_MEGABYTES = 2000
MOST_TIME_PER_PAIR = 1.2  # at the largest size, over that at the smallest


def write_corpus(path: Path, pairs: int) -> None:
    """Made-up words: spaced Latin on one side, unspaced Chinese characters on the other."""
    random = np.random.default_rng(0)

    def zipf(size: int, count: int) -> np.ndarray:
        return np.exp(random.uniform(0, np.log(size), count)).astype(int) - 1

    syllables = [first + vowel for first in "bcdfghklmnprstvw" for vowel in "aeiou"]
    latin = ["".join(random.choice(syllables, len(str(rank)))) for rank in range(WORDS)]
    han = [
        "".join(chr(0x4E00 + code) for code in zipf(4000, 1 + (rank > 300)))
        + "，" * (rank % 9 == 4)
        for rank in range(WORDS)
    ]
    with path.open("w", encoding="utf-8") as file:
        for start in range(0, pairs, CHUNK):
            lengths = 2 + random.gamma(4, (MEAN_WORDS - 2) / 4, min(CHUNK, pairs - start))
            ends = np.cumsum(lengths.round().astype(int))
            for sentence in np.split(zipf(WORDS, ends[-1]), ends[:-1]):
                ranks = sentence.tolist()
                source = " ".join([latin[rank] for rank in ranks]).capitalize()
                file.write(f"{source}.\t{''.join([han[rank] for rank in ranks])}。\n")


def run_one_step(corpus: Path, out: Path, cache: Path) -> dict[str, float]:
    command = [sys.executable, str(TRAIN), "--data", str(corpus), "--steps", "1", "--out", str(out)]
    environment = os.environ | {"FLAX_TRANSFORMER_CACHE": str(cache)}
    started = time.monotonic()
    process = subprocess.Popen(command, env=environment, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - started
    if status:
        sys.exit(f"train.py failed on {corpus}")
    first_row = json.loads((out / "metrics.jsonl").read_text(encoding="utf-8").split("\n")[0])
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "first_step_seconds": round(first_row["seconds"], 1),
        "seconds": round(seconds, 1),
        "peak_megabytes": round(peak_bytes / 1e6),
    }


def measure(pairs: int) -> dict:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        corpus = folder / "synthetic.tsv"
        write_corpus(corpus, pairs)
        runs = {
            run: run_one_step(corpus, folder / run, folder / "cache") for run in ("cold", "cached")
        }
        return {"pairs": pairs, "file_megabytes": round(corpus.stat().st_size / 1e6), **runs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, nargs="+", default=[200_000, 2_000_000])
    parser.add_argument("--out", type=Path, help="also write the JSON here")
    arguments = parser.parse_args()

    sizes = [measure(pairs) for pairs in sorted(arguments.pairs)]
    per_pair = [size["cold"]["first_step_seconds"] / size["pairs"] for size in sizes]
    largest = sizes[-1]["cold"]
    goals = {
        "time": largest["first_step_seconds"] <= MOST_SECONDS,
        "memory": largest["peak_megabytes"] <= MOST_MEGABYTES,
        "linear": per_pair[-1] <= MOST_TIME_PER_PAIR * per_pair[0],
    }
    result = json.dumps({"cores": os.cpu_count(), "sizes": sizes, "goals": goals}, indent=2)
    print(result)
    if arguments.out:
        arguments.out.write_text(result + "\n")
    sys.exit(0 if all(goals.values()) else 1)


if __name__ == "__main__":
    main()

"""A student's speed with greedy search, beside its teacher's, from text to text.

python -m benchmarks.distillation TEACHER STUDENT sentences.txt
"""

import argparse
from functools import partial
from pathlib import Path

import flax_transformer as ft
from benchmarks.harness import speeds_in_turns, table
from flax_transformer.config import BEAM
from flax_transformer.parity.speed.turns import Spread, ratio

ROUNDS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in "teacher", "student", "sentences":
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    lines = arguments.sentences.read_text("utf-8").splitlines()
    teacher, student = ft.load(arguments.teacher), ft.load(arguments.student)
    searches = {
        f"teacher, beam {BEAM}": partial(teacher.translate, lines),
        "teacher, greedy": partial(teacher.translate, lines, beam=1),
        "student, greedy": partial(student.translate, lines, beam=1),
    }
    for search in searches.values():
        search()  # a run compiles the first time

    speeds = speeds_in_turns(searches, len(lines), ROUNDS)
    first = next(iter(speeds.values()))
    rows = [
        [name, Spread.of(own).show(), ratio(own, first).show("{:.2f}")]
        for name, own in speeds.items()
    ]
    print(table(["search", "sentences a second", "ratio"], rows))


if __name__ == "__main__":
    main()

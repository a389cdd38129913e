"""How a run translates test sentences as people type them, and how its exports score.

python -m benchmarks.real_text RUN TEST [--parts typing spans exports pipe]
"""

import argparse
import ast
import io
import re
import subprocess
import sys
import time
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import flax_transformer as ft
from benchmarks.harness import ROOT, table
from flax_transformer.data import read_pairs
from flax_transformer.interop.model_card import USAGE
from flax_transformer.text.bleu import bleu

Rows = Iterator[tuple[str, str]]

RETYPED: dict[str, Callable[[str], str]] = {
    "’ for '": lambda text: text.replace("'", "’"),
    "all capitals": str.upper,
    "no final full stop": lambda text: text.removesuffix(".").strip(),
}
# Each takes the place of a random word, which is WORD.
SPANS = ("{name}", "%d", "<b>WORD</b>", "https://example.org/a?b=1", "ann@example.org", "WORD 🙂")
LOOP = re.compile(r"(\S.{0,30}?)(?:\s*\1){3}")  # four times in a row


class Trial:
    def __init__(self, run: Path, test: str) -> None:
        self.run, self.translator = run, ft.load(run)
        self.sources, self.references = map(
            list, zip(*read_pairs(test, held_out=True), strict=True)
        )
        self.clean, self.warnings = self.translate(self.sources)

    def translate(self, texts: list[str]) -> tuple[list[str], str]:
        with redirect_stderr(io.StringIO()) as warnings:
            return self.translator.translate(texts), warnings.getvalue()

    def score(self, found: list[str]) -> str:
        return f"BLEU {bleu(found, self.references)[0]:.2f}"

    def typing(self) -> Rows:
        for name, retype in RETYPED.items():
            yield name, self.score(self.translate(list(map(retype, self.sources)))[0])
        accented = [text.replace("e", "é", 1) for text in self.sources[:200]]
        forms = ([unicodedata.normalize(form, it) for it in accented] for form in ("NFC", "NFD"))
        yield "decomposed accents", _share_same(*(self.translate(texts)[0] for texts in forms))
        starts = range(0, len(self.sources), 3)
        lines, parts = (
            [" ".join(it[i : i + 3]) for i in starts] for it in (self.sources, self.clean)
        )
        yield "three sentences a line", _share_same(self.translate(lines)[0], parts)

    def spans(self) -> Rows:
        """A span counts only if the model placed it, not if it was added with a warning."""
        random, copied, sources = Random(0), 0, self.sources[:: len(self.sources) // 200 or 1]
        for kind in (*SPANS, "a year"):
            texts, wanted = [], []
            for source in sources:
                span = str(random.randrange(1000, 2100)) if kind == "a year" else kind
                word = random.choice([*re.finditer(r"\w+(?:'\w+)?|^\W+$", source)])
                new = span.replace("WORD", word[0])
                texts.append(source[: word.start()] + new + source[word.end() :])
                wanted.append(".*".join(re.escape(it.strip()) for it in span.split("WORD")))
            found, warnings = self.translate(texts)
            warned = set(map(int, re.findall(r"line (\d+): the model did not copy", warnings)))
            there = [bool(re.search(*pair)) for pair in zip(wanted, found, strict=True)]
            placed = sum(yes and number not in warned for number, yes in enumerate(there, 1))
            silent = sum(not yes and number not in warned for number, yes in enumerate(there, 1))
            copied += placed
            yield kind, f"{placed / len(texts):.1%} copied; {silent} lost with no warning"
        yield "all spans", f"{copied / len(sources) / (len(SPANS) + 1):.1%} copied"

    def exports(self) -> Rows:
        """By the code in each export's model card, which is that of the docs."""
        for to in ("transformers", "ctranslate2"):
            found = []
            with TemporaryDirectory() as folder:
                ft.export(self.run, to, folder)
                for start in range(0, len(self.sources), 250):
                    with redirect_stdout(io.StringIO()) as printed:
                        texts = self.sources[start : start + 250]
                        exec(USAGE[to], {"folder": folder, "texts": texts})
                    found += ast.literal_eval(printed.getvalue())
            broken = sum("\ufffd" in text for text in found) / len(found)
            yield to, f"{self.score(found)}; {_share_same(found, self.clean)}; {broken:.1%} with �"

    def pipe(self) -> Rows:
        command = [sys.executable, "-m", "flax_transformer", "translate", str(self.run.absolute())]
        pipes, times = subprocess.PIPE, []
        with subprocess.Popen(command, cwd=ROOT, stdin=pipes, stdout=pipes, bufsize=0) as process:
            assert process.stdin and process.stdout
            for source in self.sources[:21]:
                began = time.perf_counter()
                process.stdin.write(f"{source}\n".encode())
                process.stdout.readline()
                times.append(time.perf_counter() - began)
        yield "a line on an open pipe", f"answered in {1000 * sorted(times)[10]:.0f} ms (median)"


def _share_same(ones: list[str], others: list[str]) -> str:
    same = sum("".join(a.split()) == "".join(b.split()) for a, b in zip(ones, others, strict=True))
    return f"{same / len(ones):.1%} the same"


def main(arguments: list[str] | None = None) -> None:
    parts = ["typing", "spans", "exports", "pipe"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("test", help="any corpus")
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts)
    options = parser.parse_args(arguments)
    trial = Trial(options.run, options.test)
    loops, cuts = sum(bool(LOOP.search(it)) for it in trial.clean), trial.warnings.count("was cut")
    rows = [("as given", f"{trial.score(trial.clean)}; {loops} lines loop, and {cuts} are cut")]
    rows += [row for part in options.parts for row in getattr(trial, part)()]
    print(table(["input or export", "result"], rows))


if __name__ == "__main__":
    ft.tune_process()
    main()

"""How a run translates test sentences as people type them.

python -m benchmarks.real_text RUN TEST [--parts typing spans numbers glossary growth pipe]
"""

import argparse
import gc
import re
import subprocess
import sys
import time
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random

import flax_transformer as ft
from benchmarks.harness import ROOT, table
from flax_transformer.data import read_pairs
from flax_transformer.data.tokenizing.tokenizer import written
from flax_transformer.text.bleu import bleu

Rows = Iterator[tuple[str, str]]

RETYPED: dict[str, Callable[[str], str]] = {
    "’ for '": lambda text: text.replace("'", "’"),
    "all capitals": str.upper,
    "no final full stop": lambda text: text.removesuffix(".").strip(),
}
# Each takes the place of a random word, which is WORD.
SPANS = ("{name}", "<b>WORD</b>", "https://example.org/a?b=1", "WORD 🙂", "`make_report`")
# Synthetic English sentences, and the numbers that each may hold. Each 9 stands for any digit.
NUMBERS = {
    "It costs {} dollars.": ("9.9", "9.99", "99", "999", "99.99", "9,999", "0.9"),
    "It is {} degrees.": ("-9", "-99", "99", "99.9", "-9.9"),
    "He was born in {}.": ("1999",),
    "I am {}.": ("99",),
    "She bought {} books yesterday.": ("99", "900", "999"),
    "The answer is {}.": ("9.9999", "-999", "99999", "0.09", "999999"),
    "We walked {} kilometers.": ("9.9", "99", "99.9"),
    "About {} people live in this town.": ("90000", "99,000", "9999", "9,000,000"),
    "Prices rose by {}%.": ("99", "9.9"),
    "My room number is {}.": ("999", "9099"),
}
HARD_LINES: dict[str, Callable[[int], str]] = {
    "dots": lambda size: "Hi" + "." * size,
    "an open tag": lambda size: "<a " + "=" * size,
    "sentences": lambda size: "Hi there. " * (size // 10),
    "tags": lambda size: "<b>a</b> " * (size // 9),
}
LOOP = re.compile(r"(\S.{0,30}?)(?:\s*\1){4}")  # five times in a row


class Trial:
    def __init__(self, run: Path, test: str) -> None:
        self.run, self.translator = run, ft.load(run)
        self.sources, self.references = map(
            list, zip(*read_pairs(test, held_out=True), strict=True)
        )
        self.clean = self.translate(self.sources)

    def translate(self, texts: list[str], glossary: dict[str, str] | None = None) -> list[str]:
        return [best.text for (best,) in self.translator.pipeline(glossary=glossary)(texts)]

    def as_given(self) -> Rows:
        translator, tokenizer = self.translator, self.translator.tokenizer
        found = translator.engine.search(tokenizer.encode(self.sources), translator.search_config)
        raw = [written(tokenizer, best.ids).strip() for (best,) in found]
        for name, texts in ("the raw search", raw), ("as given", self.clean):
            loops = sum(bool(LOOP.search(text)) for text in texts)
            yield name, f"{self.score(texts)}; {loops} lines loop"

    def score(self, found: list[str]) -> str:
        return f"BLEU {bleu(found, self.references)[0]:.2f}"

    def typing(self) -> Rows:
        for name, retype in RETYPED.items():
            yield name, self.score(self.translate(list(map(retype, self.sources))))
        accented = [text.replace("e", "é", 1) for text in self.sources[:200]]
        forms = ([unicodedata.normalize(form, it) for it in accented] for form in ("NFC", "NFD"))
        yield "decomposed accents", _share_same(*(self.translate(texts) for texts in forms))
        starts = range(0, len(self.sources), 3)
        lines, parts = (
            [" ".join(it[i : i + 3]) for i in starts] for it in (self.sources, self.clean)
        )
        yield "three sentences a line", _share_same(self.translate(lines), parts)

    def spans(self) -> Rows:
        """Every span must come out once. One that the model left out is placed with a warning."""
        random, sources = Random(0), self.sources[:: len(self.sources) // 100 or 1]
        for kind in SPANS:
            texts = []
            for source in sources:
                word = random.choice([*re.finditer(r"\w+(?:'\w+)?|^\W+$", source)])
                new = kind.replace("WORD", word[0])
                texts.append(source[: word.start()] + new + source[word.end() :])
            found = [best for (best,) in self.translator.pipeline()(texts)]
            wanted = list(filter(None, map(str.strip, kind.split("WORD"))))
            once = sum(all(it.text.count(span) == 1 for span in wanted) for it in found)
            placed = sum(any("left out" in warning for warning in it.warnings) for it in found)
            yield kind, f"{once} of {len(texts)} copied once; the model left out {placed}"

    def numbers(self) -> Rows:
        """For English sources. A number is right only in digits, whole, and with no other."""
        random = Random(0)
        probes = [
            (sentence, re.sub("9", lambda _: random.choice("123456789"), form))
            for sentence, forms in NUMBERS.items()
            for form in forms * 10
        ]
        found = self.translate([sentence.format(number) for sentence, number in probes])
        wrong = [
            f"{number} → {text}"
            for (_, number), text in zip(probes, found, strict=True)
            if re.findall(r"-?\d+(?:\.\d+)*", text.replace(",", "")) != [number.replace(",", "")]
        ]
        examples = "; ".join(random.sample(wrong, min(len(wrong), 3)))
        yield "numbers", f"{1 - len(wrong) / len(probes):.1%} of {len(probes)} right; {examples}"

    def glossary(self) -> Rows:
        """The terms are the test set's own: each is linked to what most often comes with it."""
        terms = linked_terms(self.sources, self.references)
        found, matched = self.translate(self.sources, terms), 0
        for source, text in zip(self.sources, found, strict=True):
            wanted = [terms[word] for word in re.findall(r"\w+", source.lower()) if word in terms]
            matched += bool(wanted)
            assert all(translation in text for translation in wanted), (source, text)
        yield f"a glossary of {len(terms)} terms, in {matched} lines", self.score(found)

    def growth(self) -> Rows:
        """Only the handling of text is timed. If it is linear, the time grows 4 times too."""
        pipeline = self.translator.pipeline()
        gc.freeze()  # or a collection would search all of JAX's objects
        for name, line in HARD_LINES.items():
            times = []
            for size in 25_000, 100_000:
                began = time.process_time()
                pipeline.read(line(size))
                times.append(time.process_time() - began)
            yield f"4 times as long a line of {name}", f"{times[1] / times[0]:.1f} times the time"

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


def linked_terms(sources: list[str], references: list[str]) -> dict[str, str]:
    """Longer words, each with a target word, or pair of Han characters, that it mostly meets."""
    met: dict[str, Counter[str]] = defaultdict(Counter)
    counts: Counter[str] = Counter()
    for source, reference in zip(sources, references, strict=True):
        words = set(re.findall(r"\b[a-z]{4,}\b", source.lower()))
        others = set(re.findall(r"(?=([一-鿿]{2}|\b[^\W\d一-鿿]{3,}))", reference))
        counts.update(words | others)
        for word in words:
            met[word].update(sorted(others))
    terms: dict[str, str] = {}
    for word, others_met in met.items():
        for other, both in others_met.most_common(3):
            if both >= 3 and 2 * both / (counts[word] + counts[other]) >= 0.7:
                terms.setdefault(word, other)
    return terms


def _share_same(ones: list[str], others: list[str]) -> str:
    same = sum("".join(a.split()) == "".join(b.split()) for a, b in zip(ones, others, strict=True))
    return f"{same / len(ones):.1%} the same"


def main(arguments: list[str] | None = None) -> None:
    parts = ["typing", "spans", "numbers", "glossary", "growth", "pipe"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("test", help="any corpus")
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts)
    options = parser.parse_args(arguments)
    trial = Trial(options.run, options.test)
    rows = list(trial.as_given())
    rows += [row for part in options.parts for row in getattr(trial, part)()]
    print(table(["input or export", "result"], rows))


if __name__ == "__main__":
    ft.tune_process()
    main()

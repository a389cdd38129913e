"""From segments of text to their translations:

segment → spans masked → sentences with stand-ins → ids → engine → text → spans put back
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain
from random import Random
from typing import NamedTuple

import regex

from flax_transformer.config import SearchConfig, TextConfig
from flax_transformer.data.summary import excerpt
from flax_transformer.data.tokenizing import tasks
from flax_transformer.data.tokenizing.stand_ins import stand_ins_for
from flax_transformer.data.tokenizing.tokenizer import Task, Tokenizer
from flax_transformer.errors import InputError, warn
from flax_transformer.text import spelling, splitting
from flax_transformer.text.glossary import Glossary
from flax_transformer.text.placing import Placing, count_groups
from flax_transformer.text.spans import Found, Masked, Segment, Span, find_spans
from flax_transformer.translator.engine import Engine
from flax_transformer.translator.sentences import Sentence, translate_sentences

SURROGATE = re.compile("[\ud800-\udfff]")
LETTER = regex.compile(r"\p{L}")
CHUNK = 128  # segments
LONGEST_TOKEN = 32  # characters, on average; a text of more is cut before it is tokenized


@dataclass(frozen=True)
class Translation:
    text: str
    score: float
    warnings: list[str] = field(default_factory=list)  # what a reader should check
    # The text, with the spans that the caller marked as pieces of their own.
    pieces: list[str | Span] = field(default_factory=list, repr=False, compare=False)


class Part(NamedTuple):
    """A stretch of a line. The model translates its `sentence`, and all else is copied."""

    source: str
    before: Masked
    sentence: Sentence | None = None
    after: Masked = Masked("")


@dataclass
class Line:
    """A segment, ready for the model."""

    indent: str
    tag: str  # of a language, which each sentence gets
    translates: bool
    seed: int
    marked: set[Span]  # by the caller
    parts: list[Part] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def sentences(self) -> list[Sentence]:
        return [part.sentence for part in self.parts if part.sentence]


@dataclass(frozen=True)
class Pipeline:
    """A translator with its options chosen. It prints nothing; `report` does that."""

    engine: Engine
    tokenizer: Tokenizer
    task: Task
    search: SearchConfig
    text: TextConfig
    language: str | None  # the source's, for its abbreviations
    split: bool | None
    glossary: Glossary
    seed: int | None
    _seen: Counter[int] = field(default_factory=Counter)

    def __call__(self, segments: Iterable[Segment], first_line: int = 1) -> list[list[Translation]]:
        """Each segment's best translations, best first. An error counts from `first_line`."""
        if isinstance(segments, str):
            raise InputError("translate takes a list of texts; put a single one in brackets")
        numbered = list(enumerate(segments, first_line))

        def translate(chunk: list[tuple[int, Segment]]) -> list[list[Translation]]:
            return self.translate([self.read(segment, number) for number, segment in chunk])

        if not self.engine.runs_in_background or len(numbered) <= 2 * CHUNK:
            return translate(numbered)
        # One chunk's text is handled while the engine searches others. Like lengths batch well.
        numbered.sort(key=lambda each: -len(str(each[1])))
        chunks = [numbered[start : start + CHUNK] for start in range(0, len(numbered), CHUNK)]
        with ThreadPoolExecutor(3) as threads:
            found = zip(numbered, chain(*threads.map(translate, chunks)), strict=True)
        return [result for _, result in sorted(found, key=lambda each: each[0][0])]

    def read(self, segment: Segment, number: int = 1) -> Line:
        first, others = _checked(segment, number)
        text = first.lstrip("\ufeff")  # files that were joined have one in the middle
        indent = text[: len(text) - len(text.lstrip())]
        tag, text = splitting.language_tag(text.lstrip())
        if text or others:
            tasks.check_told(self.task, tag + text)
        # T5 has many jobs, and translates when its prefix says so.
        is_told = (tag or self.task.prefix).lower().startswith("translate")
        translates = self.text.translates or is_told
        marked = {piece for piece in others if isinstance(piece, Span)}
        line = Line(indent, tag, translates, self._seed_of([text, *others]), marked)

        def find(text: str) -> list[Found]:
            found = find_spans(text) if translates and self.text.copies_spans else []
            return self.glossary.find(text, found) if self.glossary else found

        masked = Masked.of([text, *others], find)
        split = translates if self.split is None else self.split
        texts = splitting.split_sentences(masked.text, self.language) if split else [masked.text]
        for sentence in masked.divided(texts):
            self._add(line, sentence)
        return line

    def translate(self, lines: list[Line]) -> list[list[Translation]]:
        sentences = [sentence for line in lines for sentence in line.sentences]
        translate_sentences(self.engine, self.tokenizer, sentences, self.search, self.text)
        counts = [max((len(it.drafts) for it in line.sentences), default=1) for line in lines]
        return [
            [_assembled(line, rank) for rank in range(count)]
            for line, count in zip(lines, counts, strict=True)
        ]

    def _add(self, line: Line, masked: Masked) -> None:
        """Add this text to the line's parts: whole, or in halves if the model cannot take it."""
        words = masked.text.rstrip()
        as_typed = "", words, masked.text[len(words) :]
        texts = splitting.peeled(masked.text) if line.translates else as_typed
        before, core, after = masked.divided(texts)
        limit = self.engine.config.max_length
        is_short = len(core.text) <= LONGEST_TOKEN * limit
        warnings: list[str] = []
        readable = self._spellable(core, warnings) if line.translates and is_short else core

        if not (LETTER.search(readable.text) if line.translates else readable.text):
            line.parts.append(Part(masked.text, masked))
            line.warnings += warnings
        elif is_short and (sentence := self._sentence(readable, line, warnings)):
            line.parts.append(Part(masked.text, before, sentence, after))
        elif len(core.text) == 1:
            raise InputError(f"the model takes only {limit} tokens; raise its max_length")
        else:
            if count_groups(readable) > len(stand_ins_for(self.tokenizer).names):
                line.warnings.append("a sentence has too many spans to copy, so it was split")
            else:
                line.warnings.append(f"too long for the model's {limit} tokens, so it was split")
            left, right = splitting.halves(core.text)
            for half in masked.divided([before.text + left, right + after.text]):
                self._add(line, half)

    def _spellable(self, masked: Masked, warnings: list[str]) -> Masked:
        """With the words that the vocabulary cannot spell as spans too."""
        bare = self.tokenizer.bare
        if bare.is_byte_level:
            return masked
        more = Masked.of(masked.pieces(), lambda text: spelling.find_unspellable(text, bare))
        known = set(masked.spans)
        if words := [excerpt(span.text) for span in more.spans if span not in known]:
            warnings.append(f"copied what the model cannot spell, such as {words[0]}")
        return more

    def _sentence(self, masked: Masked, line: Line, warnings: list[str]) -> Sentence | None:
        """None if it has too many spans or tokens."""
        text, placing, stand_ins = masked.text, None, stand_ins_for(self.tokenizer)
        if masked.spans:  # then text that looks like a stand-in must be hidden as well
            masked = Masked.of(masked.pieces(), lambda text: _matches(stand_ins.pattern, text))
            if count_groups(masked) > len(stand_ins.names):
                return None
            placing = Placing(masked, stand_ins)
            text = placing.source
        if line.translates:
            text = spelling.normalized(text, self.tokenizer.bare)
        (ids,) = self.tokenizer.encode([line.tag + text])
        if len(ids) > self.engine.config.max_length:
            return None
        seed = (line.seed + len(line.parts)) % 2**32
        return Sentence(text, ids, placing, line.translates, seed, warnings)

    def _seed_of(self, pieces: Sequence[str | Span]) -> int:
        """From the seed, the text and how often that has come, so other lines do not matter."""
        if not self.search.sampling:
            return 0
        text = unicodedata.normalize("NFC", "".join(map(_text_of, pieces)).strip())
        key = Random(None if self.seed is None else f"{self.seed} {text}").getrandbits(64)
        self._seen[key] += 1
        return Random(key + self._seen[key]).getrandbits(32)


def report(results: Iterable[list[Translation]], first_line: int = 1) -> None:
    """Print the warnings of each line's best translation."""
    for number, (best, *_) in enumerate(results, first_line):
        for warning in best.warnings:
            warn(f"line {number}: {warning}")


def _checked(segment: Segment, number: int) -> tuple[str, list[str | Span]]:
    """The text that the segment begins with, and its other pieces."""
    if isinstance(segment, str) and not SURROGATE.search(segment):
        return segment, []
    pieces = [segment] if isinstance(segment, str) else segment
    if not isinstance(pieces, list) or not all(isinstance(it, str | Span) for it in pieces):
        raise InputError(f"line {number} is {type(segment).__name__}, not text")
    if any(SURROGATE.search(_text_of(piece)) for piece in pieces):
        raise InputError(f"line {number} is not valid Unicode; save or send it as UTF-8")
    first, *others = _merged(pieces, {piece for piece in pieces if isinstance(piece, Span)})
    return _text_of(first), others


def _merged(pieces: Iterable[str | Span], kept: set[Span]) -> list[str | Span]:
    """The spans that are `kept`, with one text, which may be empty, on each side of each."""
    merged: list[str | Span] = []
    texts: list[str] = []
    for piece in pieces:
        if piece in kept:
            merged += ["".join(texts), piece]
            texts = []
        else:
            texts.append(_text_of(piece))
    return [*merged, "".join(texts)]


def _assembled(line: Line, rank: int) -> Translation:
    """A line's n-th translation joins the n-th of each sentence, or the last that it has."""
    texts, scores = [], []
    spans: list[Span] = []
    warnings = list(line.warnings)
    for _, before, sentence, after in line.parts:
        middle = Masked("")
        if sentence:
            draft = sentence.drafts[: rank + 1][-1]
            placing = sentence.placing
            middle = placing.restored(draft.text) if placing else Masked(draft.text)
            scores.append(draft.score)
            warnings += sentence.warnings + draft.warnings
        texts.append(before.text + middle.text + after.text)
        spans += [*before.spans, *middle.spans, *after.spans]
    text = line.indent + splitting.joined([part.source for part in line.parts], texts)

    pieces = _merged(Masked(text, spans).pieces(), line.marked) if spans else [text]
    score = sum(scores) / max(len(scores), 1)
    text = "".join(map(_text_of, pieces))
    return Translation(text, score, [*dict.fromkeys(warnings)], [it for it in pieces if it])


def _matches(pattern: regex.Pattern, text: str) -> list[Found]:
    return [Found(it.start(), it.end(), Span(it[0])) for it in pattern.finditer(text)]


def _text_of(piece: str | Span) -> str:
    return piece if isinstance(piece, str) else piece.text

"""From lines of text to their translations:

line → spans masked → sentences with stand-ins → ids → engine → text → spans put back
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from numbers import Integral
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, NamedTuple

import regex

from flax_transformer.config import BEAM, Precision, Sampling
from flax_transformer.data.readers.labels import label_of
from flax_transformer.data.summary import excerpt
from flax_transformer.data.tokenizing import tasks
from flax_transformer.data.tokenizing.stand_ins import stand_ins_for
from flax_transformer.errors import InputError, warn
from flax_transformer.text import spelling, splitting
from flax_transformer.text.glossary import Glossary, open_glossary
from flax_transformer.text.placing import GROUP, Placing
from flax_transformer.text.spans import SLOT, Found, Masked, Spans, find_spans
from flax_transformer.translator.sentences import Searcher, Sentence

if TYPE_CHECKING:
    from flax_transformer.translator import Translator

SURROGATE = re.compile("[\ud800-\udfff]")
LETTER = regex.compile(r"\p{L}")
CHUNK = 128  # lines
LONGEST_TOKEN = 32  # characters, on average; a text of more is cut before it is tokenized


@dataclass(frozen=True)
class Translation:
    text: str
    score: float
    warnings: list[str] = field(default_factory=list)  # what a reader should check


class Part(NamedTuple):
    """A masked stretch of a line. The model translates its `sentence`, and all else is copied."""

    source: str
    before: str
    sentence: Sentence | None = None
    after: str = ""


@dataclass
class Line:
    """A text, ready for the model."""

    indent: str
    tag: str  # of a language, which each sentence gets
    translates: bool
    seed: int
    spans: Spans
    given: Spans  # those that the caller hid, which stay hidden
    parts: list[Part] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def sentences(self) -> list[Sentence]:
        return [part.sentence for part in self.parts if part.sentence]

    def translation(self, rank: int) -> Translation:
        """The n-th translation joins the n-th of each sentence, or the last that it has."""
        texts, scores, warnings = [], [], list(self.warnings)
        for _, text, sentence, after in self.parts:
            if sentence:
                draft = sentence.drafts[: rank + 1][-1]
                text += sentence.placing.restored(draft.text) if sentence.placing else draft.text
                scores.append(draft.score)
                warnings += draft.warnings
            texts.append(text + after)
        text = self.indent + splitting.joined([part.source for part in self.parts], texts)
        if self.spans:
            text = SLOT.sub(
                lambda it: it[0] if it[0] in self.given else self.spans[it[0]].text, text
            )
        return Translation(text, sum(scores) / max(len(scores), 1), [*dict.fromkeys(warnings)])


class Pipeline:
    """A translator with its options chosen. It prints nothing; `report` does that.

    The beam is by default 4, or `n_best` if that is wider, and 1 is greedy. A model that translates
    gets its text `split` into sentences. `sample` draws a translation instead of searching.
    A `precision` of "bf16" or "auto" is faster, but lets the batch decide a near tie.
    """

    def __init__(
        self,
        translator: "Translator",
        *,
        n_best: int = 1,
        beam: int | None = None,
        batch_size: int | None = None,
        length_penalty: float | None = None,
        split: bool | None = None,
        glossary: Glossary | Mapping[str, str] | str | Path | None = None,
        sample: bool = False,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        precision: Precision = "float32",
        cut_short: bool = False,
    ) -> None:
        tasks.check_directed(translator.tokenizer)
        sampling, saved = Sampling(temperature, top_k, top_p), translator.search_config
        if not sample and (sampling != Sampling() or seed is not None):
            raise InputError("--temperature, --top-k, --top-p and --seed need --sample")
        if not isinstance(seed, Integral | None):
            raise InputError(f"seed (--seed) must be a whole number, not {seed!r}")
        if beam is None:
            usual = max(BEAM, n_best) if isinstance(n_best, int) else BEAM
            beam = 1 if sample else usual
        self.search = replace(
            saved,
            beam=beam,
            n_best=n_best,
            length_penalty=saved.length_penalty if length_penalty is None else length_penalty,
            batch_size=batch_size,
            sampling=sampling if sample else None,
            precision=precision,
            cut_short=cut_short,
        )
        self.split, self.seed = split, seed
        self.glossary = open_glossary(glossary, translator.direction)
        self.engine, self.tokenizer = translator.engine, translator.tokenizer
        self.task, self.config = self.tokenizer.task, translator.text_config
        self._language = label_of(translator.direction.source or "").language
        self._bare, self._stand_ins = self.tokenizer.bare, stand_ins_for(self.tokenizer)
        self._searcher = Searcher(self.engine, self.tokenizer, self.search, self.config)
        self._seen: Counter[int] = Counter()

    def __call__(self, texts: Iterable[str], first_line: int = 1) -> list[list[Translation]]:
        """Each text's best translations, best first. An error counts from `first_line`."""
        if isinstance(texts, str):
            raise InputError("translate takes a list of texts; put a single one in brackets")
        texts = list(texts)
        for number, text in enumerate(texts, first_line):
            if not isinstance(text, str):
                raise InputError(f"line {number} is {type(text).__name__}, not text")
            if SURROGATE.search(text):
                raise InputError(f"line {number} is not valid Unicode; save or send it as UTF-8")

        def translate(indices: Iterable[int]) -> list[list[Translation]]:
            return self.translate([self.read(texts[index]) for index in indices])

        if not self.engine.runs_in_background or len(texts) <= 2 * CHUNK:
            return translate(range(len(texts)))
        # One chunk's text is handled while the engine searches others. Like lengths batch well.
        order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
        chunks = [order[start : start + CHUNK] for start in range(0, len(order), CHUNK)]
        with ThreadPoolExecutor(3) as threads:
            found = dict(zip(order, chain(*threads.map(translate, chunks)), strict=True))
        return [found[index] for index in range(len(texts))]

    def read(self, source: str) -> Line:
        text = source.lstrip("\ufeff")  # files that were joined have one in the middle
        indent = text[: len(text) - len(text.lstrip())]
        tag, text = splitting.language_tag(text.lstrip())
        if text:
            tasks.check_told(self.task, tag + text)
        # T5 has many jobs, and translates when its prefix says so.
        is_told = (tag or self.task.prefix).lower().startswith("translate")
        translates = self.config.translates or is_told
        given = source.spans if isinstance(source, Masked) else Spans()
        line = Line(indent, tag, translates, self._seed_of(text), Spans(given), given)

        def find(text: str) -> list[Found]:
            found = find_spans(text) if translates and self.config.copies_spans else []
            return self.glossary.find(text, found) if self.glossary else found

        if not given:  # a slot that was typed is a span too
            text = SLOT.sub(lambda typed: line.spans.hide(typed[0]), text)
        text = line.spans.hide_found(find, text)
        split = translates if self.split is None else self.split
        for sentence in splitting.split_sentences(text, self._language) if split else [text]:
            self._add(line, sentence)
        return line

    def translate(self, lines: list[Line]) -> list[list[Translation]]:
        self._searcher.translate([sentence for line in lines for sentence in line.sentences])
        counts = (max((len(it.drafts) for it in line.sentences), default=1) for line in lines)
        return [[*map(line.translation, range(n))] for line, n in zip(lines, counts, strict=True)]

    def _add(self, line: Line, text: str) -> None:
        """Add masked text to the line's parts: whole, or in halves if the model cannot take it."""
        as_typed = "", text.rstrip(), text[len(text.rstrip()) :]
        before, core, after = splitting.peeled(text) if line.translates else as_typed
        limit = self.engine.config.max_length
        is_short = len(core) <= LONGEST_TOKEN * limit
        if line.translates and is_short and not self.tokenizer.is_byte_level:
            core = self._spellable(line, core)

        if not (LETTER.search(core) if line.translates else core):
            line.parts.append(Part(text, text))
        elif is_short and (sentence := self._sentence(line, core)):
            line.parts.append(Part(text, before, sentence, after))
        elif len(core) == 1:
            raise InputError(f"the model takes only {limit} tokens; raise its max_length")
        else:
            if len(GROUP.findall(core)) > len(self._stand_ins.names):
                line.warnings.append("a sentence has too many spans to copy, so it was split")
            else:
                line.warnings.append(f"too long for the model's {limit} tokens, so it was split")
            left, right = splitting.halves(core)
            self._add(line, before + left)
            self._add(line, right + after)

    def _spellable(self, line: Line, text: str) -> str:
        """With the words that the vocabulary cannot spell as spans too."""
        find = partial(spelling.find_unspellable, tokenizer=self._bare)
        masked = line.spans.hide_found(find, text)
        if masked != text:
            first = next(slot for slot in SLOT.findall(masked) if slot not in text)
            word = excerpt(line.spans[first].text)
            line.warnings.append(f"copied what the model cannot spell, such as {word}")
        return masked

    def _sentence(self, line: Line, text: str) -> Sentence | None:
        """None if it has too many spans or tokens."""
        placing = None
        if SLOT.search(text):  # then text that looks like a stand-in must be hidden as well
            text = line.spans.hide_matches(self._stand_ins.pattern.pattern, text)
            if len(GROUP.findall(text)) > len(self._stand_ins.names):
                return None
            placing = Placing(text, line.spans, self._stand_ins)
            text = placing.source
        if line.translates:
            text = spelling.normalized(text, self._bare)
        (ids,) = self.tokenizer.encode([line.tag + text])
        if len(ids) > self.engine.config.max_length:
            return None
        return Sentence(text, ids, placing, line.translates, (line.seed + len(line.parts)) % 2**32)

    def _seed_of(self, text: str) -> int:
        """From the seed, the text and how often that has come, so other lines do not matter."""
        if not self.search.sampling:
            return 0
        text = unicodedata.normalize("NFC", text.strip())
        key = Random(None if self.seed is None else f"{self.seed} {text}").getrandbits(64)
        self._seen[key] += 1
        return Random(key + self._seen[key]).getrandbits(32)


def report(results: Iterable[list[Translation]], first_line: int = 1) -> None:
    """Print the warnings of each line's best translation."""
    for number, (best, *_) in enumerate(results, first_line):
        for warning in best.warnings:
            warn(f"line {number}: {warning}")

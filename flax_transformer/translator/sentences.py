"""From lines of text to their translations: one line out for each line in."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from statistics import fmean
from typing import Any, NamedTuple

from flax_transformer.config import ModelConfig, SearchConfig, TextConfig
from flax_transformer.data.readers.labels import label_of
from flax_transformer.data.summary import excerpt
from flax_transformer.data.tokenizing.tasks import TaskTokenizer
from flax_transformer.data.tokenizing.tokenizer import Tokenizer, written
from flax_transformer.decoding.hypothesis import Cut, Hypothesis
from flax_transformer.errors import warn
from flax_transformer.fast.search.buckets import search_all
from flax_transformer.model import Transformer
from flax_transformer.text import spans, splitting
from flax_transformer.text.spelling import familiar

SURE = -0.25  # a token's mean log-probability, above which a model may put a number in words
LOOPS = """; it loops, which "no_repeat_ngram": 4 in the run's model/config.json would stop"""


class Translation(NamedTuple):
    text: str
    score: float


class Sentence(NamedTuple):
    """The model reads `prefix` and `text`. The markup `before` and `after` goes around it."""

    prefix: str
    before: str
    text: str
    after: str
    seed: int


class Draft(NamedTuple):
    """One translation of one sentence."""

    text: str
    parts: Sequence[Hypothesis] = ()  # more than one if the sentence is too long
    lost: Sequence[str] = ()
    sources: Sequence[list[int]] = ()  # what the model read for each part
    search: SearchConfig = SearchConfig()
    invented: Sequence[str] = ()


def translate_lines(
    model: Transformer,
    params: dict[str, Any],
    tokenizer: Tokenizer,
    lines: Sequence[str],
    search: SearchConfig,
    handling: TextConfig,
    first_line: int = 1,
    split: bool | None = None,
    seeds: Sequence[int] = (),
    observe: Callable[[list[Draft]], None] = lambda drafts: None,
) -> list[list[Translation]]:
    """Each line's best translations, best first. Sampling takes one of `seeds` for each line.

    `observe` is given the drafts that each line's best translation is made of.
    """
    config = model.config
    named = tokenizer.task.source if isinstance(tokenizer, TaskTokenizer) else None
    language = label_of(named).language if named else (handling.language_pair or "").split(":")[0]
    split = handling.translates if split is None else split

    def sentences_of(line: str, seed: int) -> list[Sentence]:
        whole = not split and len(tokenizer.encode([line])[0]) <= config.max_length
        prefix, rest = splitting.language_tag(line.lstrip("\ufeff"))  # as in joined files
        sentences, texts = [], [rest] if whole else splitting.split_sentences(rest, language)
        for place, text in enumerate(texts):
            before = after = ""
            numbering = len(texts) > 1 and not any(map(str.isalpha, text))  # as in a list
            if numbering or (split and not any(map(str.isalnum, text))):
                before, text = text, ""
            elif handling.translates:
                before, text, after = splitting.peeled(text)
                text = familiar(text, tokenizer)
            sentences.append(Sentence(prefix, before, text, after, (seed + place) % 2**32))
        return sentences

    by_line = list(map(sentences_of, map(str.strip, lines), seeds or [0] * len(lines)))
    found = iter(
        _keeping_spans(model, params, tokenizer, [*chain(*by_line)], search, handling.translates)
    )

    results = []
    for number, sentences in enumerate(by_line, first_line):
        drafts = list(islice(found, len(sentences)))
        _report(number, [best for best, *_ in drafts], split, config)
        # A line's n-th translation joins the n-th of each sentence, or the last that it has.
        ranks = [[each[:n][-1] for each in drafts] for n in range(1, max(map(len, drafts)) + 1)]
        observe(ranks[0])
        results.append([_assembled(rank, sentences, handling.translates) for rank in ranks])
    return results


def _keeping_spans(
    model: Transformer,
    params: dict[str, Any],
    tokenizer: Tokenizer,
    sentences: list[Sentence],
    search: SearchConfig,
    translates: bool,
) -> list[list[Draft]]:
    """Translate each sentence as typed. If that loses or invents a span, try with stand-ins."""
    run = partial(_drafts, model, params, tokenizer)

    def checked(draft: Draft, source: str) -> Draft:
        if translates:
            text = spans.with_numbers_mended(source, draft.text)
            draft = draft._replace(text=text, invented=spans.invented(source, text))
        lost = spans.lost(source, draft.text)
        means = (each.score * len(each.ids) ** (search.length_penalty - 1) for each in draft.parts)
        if lost and (not translates or (min(means) > SURE and not spans.has_number(draft.text))):
            lost = [span for span in lost if not spans.is_number(span)]
        return draft._replace(lost=lost)

    def faults(draft: Draft) -> tuple[str, ...]:
        return *draft.lost, *draft.invented

    def filled(draft: Draft, source: str) -> Draft:
        text, left = spans.restored(source, draft.text)
        return draft._replace(text=text, lost=left, invented=spans.invented(source, text))

    first = zip(run(sentences, search), sentences, strict=True)
    found = [[checked(draft, sentence.text) for draft in drafts] for drafts, sentence in first]
    again = [i for i, (best, *_) in enumerate(found) if translates and faults(best)]
    again = [i for i in again if spans.SPAN.search(sentences[i].text)]
    masked = [sentences[i]._replace(text=spans.with_stand_ins(sentences[i].text)) for i in again]
    for i, drafts in zip(again, run(masked, replace(search, n_best=search.beam)), strict=True):
        drafts = [filled(draft, sentences[i].text) for draft in drafts]
        fewest, before = min(len(faults(draft)) for draft in drafts), faults(found[i][0])
        # A tie goes to the stand-ins, which leave no garbled copy, unless a number may be in words.
        if fewest < len(before) + (not all(map(spans.is_number, before))):
            found[i] = [draft for draft in drafts if len(faults(draft)) == fewest][: search.n_best]
    return found


def _drafts(
    model: Transformer,
    params: dict[str, Any],
    tokenizer: Tokenizer,
    sentences: list[Sentence],
    search: SearchConfig,
) -> list[list[Draft]]:
    limit = model.config.max_length
    encoded = tokenizer.encode([sentence.prefix + sentence.text for sentence in sentences])
    parts = [
        splitting.split_to_fit(sentence.text, tokenizer, limit, sentence.prefix)
        if len(ids) > limit
        else [ids] * bool(sentence.text)
        for sentence, ids in zip(sentences, encoded, strict=True)
    ]
    seeds = [sentence.seed for sentence, each in zip(sentences, parts, strict=True) for _ in each]
    found = iter(search_all(model, params, [*chain(*parts)], search, None, seeds))
    return [
        [
            Draft(splitting.joined(written(tokenizer, i.ids) for i in rank), rank, (), each, search)
            for rank in zip(*islice(found, len(each)), strict=False)
        ]
        or [Draft("")]
        for each in parts
    ]


def _assembled(drafts: list[Draft], sentences: list[Sentence], mend: bool) -> Translation:
    texts = []
    for draft, sentence in zip(drafts, sentences, strict=True):
        added = [span for span in draft.lost if mend and not spans.is_number(span)]
        text = spans.well_nested(sentence.text, " ".join([draft.text, *added]))
        texts.append(sentence.before + text + sentence.after)
    scores = [part.score for draft in drafts for part in draft.parts]
    return Translation(splitting.joined(texts), fmean(scores or [0.0]))


def _report(number: int, drafts: list[Draft], split: bool, config: ModelConfig) -> None:
    parts = [part for draft in drafts for part in draft.parts]
    if any(len(draft.parts) > 1 for draft in drafts) or (len(drafts) > 1 and not split):
        warn(
            f"line {number} has more than the {config.max_length} tokens that the model takes; "
            f"it is translated in {len(parts)} parts"
        )
    if cut := [part.ids for part in parts if isinstance(part, Cut)]:
        loops = not drafts[0].search.no_repeat_ngram and any(map(_ends_in_a_loop, cut))
        warn(f"line {number}: the translation was cut at the limit on its length" + LOOPS * loops)
    if lost := [span for draft in drafts for span in draft.lost]:
        warn(f"line {number}: the model did not copy {', '.join(map(excerpt, lost))}")
    if invented := [span for draft in drafts for span in draft.invented]:
        warn(f"line {number}: the model made up {', '.join(map(excerpt, invented))}")


def _ends_in_a_loop(ids: list[int]) -> bool:
    """Whether the same tokens come three times or more before the last, which may be the end."""
    ids = ids[:-1]
    return any(
        ids[-(length := max(2 * period, 8)) :] == ids[-length - period : -period]
        for period in range(1, len(ids) // 3 + 1)
    )

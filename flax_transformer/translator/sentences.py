"""Searching for the translations of sentences. What the model writes is never rewritten.

If the best hypothesis loops, or all of them make up a span, the search runs again with a ban on the
cause. A stand-in that the model leaves out goes where the model scores it best.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import regex

from flax_transformer.config import SearchConfig, TextConfig
from flax_transformer.data.summary import excerpt
from flax_transformer.data.tokenizing.stand_ins import stand_ins_for
from flax_transformer.data.tokenizing.tokenizer import Tokenizer, written
from flax_transformer.decoding.hypothesis import Cut, Hypothesis
from flax_transformer.text.placing import Placing
from flax_transformer.text.spans import DIGIT, SLOT, find_invented, numbers_of
from flax_transformer.translator.engine import Engine, Ids

LOOP_NGRAM = 4  # a sentence that loops is searched again, and may repeat no run of this many tokens
LOOP_TURNS, LOOP_TOKENS = 4, 5  # a loop has at least this many of each
NUMBER_MARGIN = 2.0  # of log-probability, within which a copied number beats another
SIGN = regex.compile(
    r"(?i:www)|^X(?=[0-9])|\uFE0F|[^\w\s.:#*+\-]"
)  # a span cannot be written without these


@dataclass
class Draft:
    """One translation of one sentence, with stand-ins for its spans."""

    text: str
    score: float
    hypothesis: Hypothesis
    warnings: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Sentence:
    """What a model is asked, and in the end its answers, best first."""

    text: str
    ids: list[int]
    placing: Placing | None  # if it has spans
    translates: bool
    seed: int
    warnings: list[str]
    no_repeat_ngram: int | None = None
    beam: int = 1
    quotas: dict[int, int] = field(default_factory=dict)
    drafts: list[Draft] = field(default_factory=list)


def translate_sentences(
    engine: Engine,
    tokenizer: Tokenizer,
    sentences: Sequence[Sentence],
    search: SearchConfig,
    text: TextConfig,
) -> None:
    """Give each sentence its `drafts`: at most `search.n_best`, each with every stand-in once."""
    vocabulary = tokenizer.vocabulary(target=True)
    names = stand_ins_for(tokenizer).names
    reserved = {name: vocabulary[name] for name in names if name in vocabulary}
    for sentence in sentences:
        sentence.beam = search.beam
        sentence.no_repeat_ngram = _sparing_numbers(search.no_repeat_ngram, sentence, tokenizer)
        if sentence.translates or sentence.placing:
            sentence.quotas = {id: int(name in sentence.text) for name, id in reserved.items()}

    waiting = list(sentences)
    while waiting:  # a sentence only comes back with a new ban, or once for a wider beam
        found = _search(engine, waiting, search)
        waiting = [it for it in waiting if not _choose(it, found[it], tokenizer, search, text)]
    _place_lacking(engine, tokenizer, sentences, search)


def _search(
    engine: Engine, sentences: list[Sentence], search: SearchConfig
) -> dict[Sentence, list[Hypothesis]]:
    groups = defaultdict(list)
    for sentence in sentences:
        groups[sentence.no_repeat_ngram, sentence.beam].append(sentence)
    found: dict[Sentence, list[Hypothesis]] = {}
    for (ngram, beam), group in groups.items():
        sources = [sentence.ids for sentence in group]
        quotas = [it.quotas for it in group] if any(it.quotas for it in group) else []
        seeds = [sentence.seed for sentence in group] if search.sampling else []
        own = replace(search, no_repeat_ngram=ngram, beam=beam, n_best=beam)
        results = engine.search(sources, own, quotas, seeds)
        found.update(zip(group, results, strict=True))
    return found


def _choose(
    sentence: Sentence,
    hypotheses: list[Hypothesis],
    tokenizer: Tokenizer,
    search: SearchConfig,
    config: TextConfig,
) -> bool:
    """Take the best drafts and return true, or change the sentence's search and return false."""
    can_ban_loops = not sentence.no_repeat_ngram or sentence.no_repeat_ngram > LOOP_NGRAM
    if can_ban_loops and _loops(hypotheses[0], sentence, tokenizer):
        sentence.no_repeat_ngram = LOOP_NGRAM
        return False

    numbers = numbers_of(sentence.text) if sentence.translates else []
    checked = [number for number in numbers if len(number) > 1]  # one digit is as good as a word
    if checked and config.copies_numbers:
        copies = _likely_copies(hypotheses, numbers, tokenizer, search.length_penalty)
        if not copies and 1 < sentence.beam == search.beam:
            sentence.beam *= 2
            return False
        hypotheses = copies + [each for each in hypotheses if each not in copies]

    placing, count = sentence.placing, search.n_best
    complete: list[Draft] = []
    incomplete: list[Draft] = []
    inventing: list[Draft] = []
    signs: set[str] = set()
    for hypothesis in hypotheses:
        text = SLOT.sub("", " ".join(written(tokenizer, hypothesis.ids).splitlines())).strip()
        draft = Draft(placing.allowed(text) if placing else text, hypothesis.score, hypothesis)
        if isinstance(hypothesis, Cut):
            draft.warnings.append("the translation was cut at the limit on its length")
        if tokenizer.unknown_id(target=True) in hypothesis.ids:
            draft.warnings.append("a character is missing, since the model's vocabulary lacks it")
        if not text:
            draft.warnings.append("the model wrote nothing")
        if lost := [it for it in checked if it not in numbers_of(text)]:
            draft.warnings.append(f"check the number {excerpt(lost[0])}, which was not copied")
        if config.copies_spans and (invented := _invented(draft.text, sentence)):
            draft.warnings.append(f"the model made up {excerpt(invented[0])}")
            signs.update(sign for span in invented for sign in SIGN.findall(span)[:1])
            inventing.append(draft)
        elif placing and (draft.text != text or placing.lacking(text)):
            incomplete.append(draft)
        else:
            complete.append(draft)
        if len(complete) == count:
            break

    sentence.drafts = (complete or incomplete or inventing)[:count]
    if complete or incomplete:
        return True
    bans = _tokens_of(signs, hypotheses, tokenizer) - sentence.quotas.keys()
    sentence.quotas |= dict.fromkeys(bans, 0)
    return not bans


def _likely_copies(
    hypotheses: list[Hypothesis], numbers: list[str], tokenizer: Tokenizer, penalty: float
) -> list[Hypothesis]:
    """A length penalty favours 18666 over 1866, so a likely hypothesis with these numbers wins."""
    totals = [each.score * len(each.ids) ** penalty for each in hypotheses]
    return [
        each
        for each, total in zip(hypotheses, totals, strict=True)
        if total >= totals[0] - NUMBER_MARGIN
        and numbers_of(written(tokenizer, each.ids)) == numbers
    ]


def _invented(text: str, sentence: Sentence) -> list[str]:
    if not sentence.translates:
        return []
    if placing := sentence.placing:
        return find_invented(*map(placing.without_stand_ins, (text, sentence.text)))
    return find_invented(text, sentence.text)


def _place_lacking(
    engine: Engine, tokenizer: Tokenizer, sentences: Sequence[Sentence], search: SearchConfig
) -> None:
    """Each round scores every place for one more stand-in of each draft, all in one batch."""
    limit = engine.config.max_length
    waiting = [(it, it.placing, draft) for it in sentences if it.placing for draft in it.drafts]
    while waiting := [(it, own, draft) for it, own, draft in waiting if own.lacking(draft.text)]:
        options, pairs = [], []
        for sentence, placing, draft in waiting:
            name = placing.lacking(draft.text)[0]
            hidden = "".join(span.text for span in placing.groups[name].spans)
            draft.warnings.append(f"the model left out {excerpt(hidden)}; check where it was put")
            options.append(placing.insertions(draft.text, name))
            pairs += [(sentence.ids, ids[:limit]) for ids in tokenizer.encode(options[-1], True)]
        scored = zip(engine.score(pairs, search), pairs, strict=True)
        for (_, _, draft), texts in zip(waiting, options, strict=True):
            own = zip(texts, islice(scored, len(texts)), strict=True)
            draft.text, (total, (_, target)) = max(own, key=lambda each: each[1][0])
            draft.score = total / len(target) ** search.length_penalty


def _tokens_of(signs: set[str], hypotheses: list[Hypothesis], tokenizer: Tokenizer) -> set[int]:
    """The tokens that hold one of these signs, and those with which the model spelt one."""
    encoded = [sign.encode() for sign in signs]
    used = {id for hypothesis in hypotheses for id in hypothesis.ids}
    writable = range(tokenizer.output_vocab_size or tokenizer.vocab_size)
    tokens = tokenizer.token_bytes(writable, target=True)
    found = {id for sign in encoded for id, token in enumerate(tokens) if sign in token}
    for id in used.intersection(writable):
        if (piece := tokens[id].strip(b" ")) and any(piece in sign for sign in encoded):
            found.add(id)
    # Tokens such as </s> and >>de<< hold signs, but they are not text.
    return {id for id in found if tokenizer.decode([id]) or len(tokens[id]) < 4}


def _loops(hypothesis: Hypothesis, sentence: Sentence, tokenizer: Tokenizer) -> bool:
    """Whether it repeats itself until it is cut, or far more than its source does."""
    if isinstance(hypothesis, Cut):
        return max(_ngrams(hypothesis.ids, LOOP_NGRAM).values(), default=0) > 1
    if not sentence.translates or not _stutters(hypothesis.ids):
        return False
    if _stutters(sentence.ids) and len(hypothesis.ids) <= 1.5 * len(sentence.ids):
        return False
    tokens = zip(hypothesis.ids, tokenizer.token_bytes(hypothesis.ids, target=True), strict=True)
    return _stutters([id for id, token in tokens if not token.isdigit()])  # 1000000 is no loop


def _stutters(ids: Ids) -> bool:
    if len(ids) - len(set(ids)) < LOOP_TURNS - 1:
        return False
    for period in range(1, len(ids) // LOOP_TURNS + 1):
        needed, run = max(LOOP_TURNS * period, LOOP_TOKENS) - period, 0
        for earlier, later in zip(ids, ids[period:], strict=False):
            run = run + 1 if earlier == later else 0
            if run == needed:
                return True
    return False


def _sparing_numbers(ngram: int | None, sentence: Sentence, tokenizer: Tokenizer) -> int | None:
    """The ban on repeats, loosened until the source's own numbers, such as 1000000, obey it."""

    def is_number(ids: Ids) -> bool:
        return regex.fullmatch(rb"\W*\d[\W\d]*", b"".join(tokenizer.token_bytes(ids))) is not None

    if ngram and DIGIT.search(sentence.text):
        while any(n > 1 and is_number(ids) for ids, n in _ngrams(sentence.ids, ngram).items()):
            ngram *= 2  # each value costs a compile
    return ngram


def _ngrams(ids: Ids, n: int) -> Counter[tuple[int, ...]]:
    return Counter(tuple(ids[start : start + n]) for start in range(len(ids) - n + 1))

"""Vary a share of the training pairs, so that a model copes with text as people type it.

A varied source has other quotes, another case or no final full stop, and keeps its target. Or
both sides get the same spans to copy, at words that translate each other.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from random import Random

import numpy as np
import regex
from jaxtyping import Int

from flax_transformer.data.summary import Pair
from flax_transformer.data.tokenizing import tasks
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.data.tokenizing.tokens import Ids, TokenizedPairs

LEAST_PAIRS = 1000  # a smaller corpus has too few to spare
MOST_VARIED = 20_000
COUNTED_TOKENS = 300_000  # that words are linked from
LEAST_DICE = 0.3

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Line_Break=SA}"  # SA is Thai and its neighbours
WORD = regex.compile(rf"[\p{{L}}\p{{M}}'’--[{UNSPACED}]]+|\d+", regex.V1)
FULL_STOP = regex.compile(r"(?<=\w)\s*[.。।۔።։]$")
ENDING = regex.compile(r"\s*\p{P}*$")
NAMES = ["name", "user", "count", "id", "file", "date"]
# A model that learnt to copy these may write one for any sign that it does not know.
TAUGHT = regex.compile(rf"\{{(?:[0-9]+|{'|'.join(NAMES)})\}}|%[sd]|</?b>")
OTHER_QUOTES = str.maketrans("'’‘“”„«»", "’''" + 5 * '"')


@dataclass(frozen=True, eq=False)
class VariedPairs(TokenizedPairs):
    varied: dict[int, tuple[Ids, Ids]] = field(default_factory=dict)

    def __getitem__(self, index: int) -> tuple[Ids, Ids]:
        return self.varied.get(index) or super().__getitem__(index)

    def gather(self, indices: Int[np.ndarray, " count"]) -> Ids:
        ids = super().gather(indices)
        ends = np.cumsum(self.lengths[indices].sum(axis=1))
        for index, end in zip(indices.tolist(), ends.tolist(), strict=True):
            if index in self.varied:
                both = np.concatenate(self.varied[index])
                ids[end - len(both) : end] = both
        return ids


def stand_in(number: int) -> str:
    """What `translate` shows a model in place of a span that it did not copy."""
    return f"{{{number}}}"


def vary(pairs: TokenizedPairs, tokenizer: Tokenizer, share: float, seed: int) -> TokenizedPairs:
    """`pairs`, with about `share` of them varied. None grows longer than the longest."""
    if not share or len(pairs) < LEAST_PAIRS:
        return pairs

    def encode(texts: Sequence[Pair]) -> list[tuple[list[int], list[int]]]:
        sources, targets = ([pair[side] for pair in texts] for side in (0, 1))
        return list(zip(tokenizer.encode(sources), tokenizer.encode(targets, True), strict=True))

    bare, (marks,) = tasks.bare(tokenizer), tokenizer.encode([""])  # the prefix and the tags
    prefix = bare.decode(marks).strip()

    def source_text(ids: list[int]) -> str:
        return (
            bare.decode(ids).strip().removeprefix(prefix).lstrip() if prefix else bare.decode(ids)
        )

    random = Random(seed)
    lexicon = {id: link for id, link in _lexicon(pairs, bare).items() if id not in marks}
    chosen = random.sample(range(len(pairs)), min(int(share * len(pairs)), MOST_VARIED))
    ids = [(source.tolist(), target.tolist()) for source, target in (pairs[i] for i in chosen)]
    texts = [(source_text(source), tokenizer.decode(target)) for source, target in ids]
    new = {}
    for index, old, again, (source, target) in zip(chosen, ids, encode(texts), texts, strict=True):
        if old != again or not any(map(str.isalpha, source)):
            continue  # the tokenizer does not give its text back, or it is no language
        if random.random() < 0.5:
            links = [lexicon[token] for token in dict.fromkeys(old[0]) if token in lexicon]
            new[index] = _with_spans(source, target, links, random)
        else:
            new[index] = _retyped(source, random), target

    lengths, longest, varied = np.array(pairs.lengths), pairs.lengths.max(0), {}
    for index, (one, other) in zip(new, encode([*new.values()]), strict=True):
        if len(one) <= longest[0] and len(other) <= longest[1]:
            varied[index], lengths[index] = (np.array(one), np.array(other)), (len(one), len(other))
    return VariedPairs(**vars(pairs) | {"lengths": lengths}, varied=varied)


def _retyped(source: str, random: Random) -> str:
    source = regex.sub(r'"(.*?)"', r"“\1”", source.translate(OTHER_QUOTES), count=1)
    if random.random() < 0.6:
        source = FULL_STOP.sub("", source)
    return random.choices([source, source.lower(), source.upper()], [15, 4, 1])[0]


def _with_spans(source: str, target: str, links: Sequence[Pair], random: Random) -> Pair:
    """Spans replace, enclose or precede linked words, or else one ends the sentence."""
    numbers = [(word, word) for word in WORD.findall(source) if word.isdigit()]
    places = [(_only(one, source), _only(other, target)) for one, other in [*numbers, *links]]
    places = [pair for pair in places if all(pair)]
    typed = random.random() < 0.15  # as an export meets them, with no stand-ins
    wanted = 1 if typed else random.choice([1, 1, 1, 2, 2, 3])  # two numbers could run together
    chosen = random.sample(places, min(len(places), wanted))
    stand_ins = map(stand_in, count(random.choice([0, 0, 0, random.randrange(5)])))

    def span() -> str:
        name = random.choice(NAMES)
        kinds = [str(random.randrange(10, 2100)), f"{{{name}}}", random.choice(["%s", "%d"])]
        return random.choice(kinds) if typed else next(stand_ins)

    if not chosen or random.random() < 0.1:
        last = span()
        return _ending_with(last, source), _ending_with(last, target)
    edits = []
    for in_source, in_target in sorted(chosen):
        first, form = span(), random.random()
        if form < 0.2:
            first = "<b>WORD</b>" if typed else f"{first}WORD{span()}"
        edits.append((in_source, in_target, first + " WORD" * (form > 0.8)))
    one = _edited(source, [(place, new) for place, _, new in edits])
    other = _edited(target, [(place, new) for _, place, new in edits])
    return (one, other) if one and other else (source, target)


def _ending_with(span: str, text: str) -> str:
    return ENDING.sub(" " * (" " in text) + span + r"\g<0>", text, count=1)


def _edited(text: str, edits: list[tuple[tuple[int, ...], str]]) -> str | None:
    """`text` with each stretch replaced, where WORD stands for what was there. None if two meet."""
    gap, done = " " * (" " in text), len(text)
    for (start, end), new in sorted(edits, reverse=True):
        if end > done:
            return None
        new = new.replace(" ", gap).replace("WORD", text[start:end])
        text, done = text[:start] + new + text[end:], start
    return text


def _only(word: str, text: str) -> tuple[int, ...]:
    """Where `word` starts and ends, if it stands once, and whole in a script with spaces."""
    if WORD.match(word):
        found = [each.span() for each in WORD.finditer(text) if each[0] == word]
        return found[0] if len(found) == 1 else ()
    return (start := text.find(word), start + len(word)) if text.count(word) == 1 else ()


def _lexicon(pairs: TokenizedPairs, tokenizer: Tokenizer) -> dict[int, Pair]:
    """For a source token that is a word, that word and its translation, if that is clear.

    That is the target token with the highest Dice coefficient: twice the pairs that hold both,
    over the pairs that hold the one plus those that hold the other.
    """
    from scipy.sparse import csr_array

    sample = range(0, len(pairs), int(pairs.lengths.sum()) // COUNTED_TOKENS + 1)

    def holding(side: int) -> csr_array:
        rows = [list(set(pairs[index][side].tolist())) for index in sample]
        tokens, starts = np.concatenate(rows), np.cumsum([0, *map(len, rows)])
        return csr_array((np.ones(len(tokens)), tokens, starts), (len(rows), tokenizer.vocab_size))

    sources, targets = holding(0), holding(1)
    both = (sources.T @ targets).tocoo()
    dice = 2 * both.data / (sources.sum(0)[both.row] + targets.sum(0)[both.col])
    clear = np.flatnonzero((dice >= LEAST_DICE) & (both.data >= 3))
    lexicon = {}
    for link in clear[np.lexsort((both.col[clear], dice[clear]))]:  # the best comes last, and stays
        one, other = (tokenizer.decode([ids[link]]).strip() for ids in (both.row, both.col))
        if all(regex.fullmatch(r"[\p{L}\p{M}]+", word) for word in (one, other)):
            lexicon[int(both.row[link])] = one, other
    return lexicon

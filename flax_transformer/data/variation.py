"""Vary a share of the training pairs, so that a model copes with text as people type it.

A varied source may get other quotes, another case or no final full stop, and keep its target. Both
sides may also get the same stand-ins or numbers to copy, at words that translate each other.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from random import Random

import numpy as np
import regex

from flax_transformer.data.corpus import Positions
from flax_transformer.data.scripts import UNSPACED
from flax_transformer.data.summary import Pair
from flax_transformer.data.tokenizing.stand_ins import StandIns, stand_ins_for
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.data.tokenizing.tokens import Ids, TokenizedPairs

LEAST_PAIRS = 1000  # a smaller corpus has too few to spare
MOST_VARIED = 20_000
STAND_IN_SHARE = 0.38  # of the varied pairs; the others get a number
RETYPED_SHARE = 0.45  # of the varied pairs, whose source gets other quotes or capitals
COUNTED_TOKENS = 300_000  # that words are linked from
LEAST_DICE = 0.3
LEAST_CONVERTED = 30  # numbers of one form, for a corpus to count as converting that form

WORD = regex.compile(rf"[\p{{L}}\p{{M}}'’\---[{UNSPACED}]]+|\d+", regex.V1)
FULL_STOP = regex.compile(r"(?<=\w)\s*[.。।۔።։]$")
ENDING = regex.compile(r"\s*\p{P}*$")
NUMBER = regex.compile(r"(?<![\p{LC}\d])-?\d++(?:[.,:/\-]\d++)*+(?!\p{LC})")
# The forms of the numbers that are taught, and how often. Each 0 is one digit or several.
FORMS = {"0": 45, "0.0": 22, "-0": 10, "-0.0": 5, "0,0": 8, "0:0": 3, "0%": 3, "0-0": 3, "0/0": 1}
OTHER_QUOTES = str.maketrans("'’‘“”„«»", "’''" + 5 * '"')


@dataclass(frozen=True, eq=False)
class VariedPairs(TokenizedPairs):
    varied: dict[int, tuple[Ids, Ids]] = field(default_factory=dict)
    with_numbers: frozenset[int] = frozenset()  # the varied pairs that were given numbers to copy
    digits: Sequence[int] = ()  # the tokens of 1 to 9, if numbers are spelt with these alone
    new_ids: Ids | None = None  # what each token of a pair with numbers becomes in this epoch

    def __getitem__(self, index: int) -> tuple[Ids, Ids]:
        if index not in self.varied:
            return super().__getitem__(index)
        source, target = self.varied[index]
        if self.new_ids is not None and index in self.with_numbers:
            return self.new_ids[source], self.new_ids[target]
        return source, target

    def gather(self, indices: Positions) -> Ids:
        ids = super().gather(indices)
        ends = np.cumsum(self.lengths[indices].sum(axis=1))
        for index, end in zip(indices.tolist(), ends.tolist(), strict=True):
            if index in self.varied:
                both = np.concatenate(self[index])
                ids[end - len(both) : end] = both
        return ids

    def in_epoch(self, epoch: int) -> "VariedPairs":
        """With other digits, so that a model must copy a number and cannot learn it by heart."""
        if self.new_ids is None or not self.digits:
            return self
        new_ids = np.arange(len(self.new_ids))
        new_ids[self.digits] = np.random.default_rng(epoch).permutation(self.digits)
        return replace(self, new_ids=new_ids)


def is_language(pairs: Sequence[Pair]) -> bool:
    """Whether both sides have letters, unlike a task such as copying digits."""
    return all(any(map(str.isalpha, "".join(side))) for side in zip(*pairs, strict=True))


def vary(pairs: TokenizedPairs, tokenizer: Tokenizer, share: float, seed: int) -> TokenizedPairs:
    """`pairs`, with about `share` of them varied. None grows longer than the longest."""
    if not share or len(pairs) < LEAST_PAIRS:
        return pairs
    random = Random(seed)
    chosen = random.sample(range(len(pairs)), min(int(share * len(pairs)), MOST_VARIED))
    sample = range(0, len(pairs), int(pairs.lengths.sum()) // COUNTED_TOKENS + 1)
    lexicon = _lexicon(pairs, sample, tokenizer)
    vocabulary = enumerate(tokenizer.token_bytes(range(tokenizer.vocab_size)))
    digits = {id: token for id, token in vocabulary if token.strip().isdigit()}
    holding_digits = [i for i in sample if not digits.keys().isdisjoint(pairs[i][0].tolist())]
    numbers = Numbers(_texts(pairs, holding_digits, tokenizer).values())
    stand_ins = stand_ins_for(tokenizer)

    new, with_numbers = {}, set()
    for index, pair in _texts(pairs, chosen, tokenizer).items():
        tokens = dict.fromkeys(pairs[index][0].tolist())
        links = [lexicon[token] for token in tokens if token in lexicon]
        if not _rewrites_a_number(pair):
            if random.random() < STAND_IN_SHARE:
                pair = _with_stand_ins(pair, links, stand_ins, random)
            else:
                pair = numbers.added(pair, links, random)
                with_numbers.add(index)
        if random.random() < RETYPED_SHARE:
            pair = _retyped(pair[0], stand_ins, random), pair[1]
        new[index] = pair

    lengths, longest, varied = np.array(pairs.lengths), pairs.lengths.max(0), {}
    for index, (one, other) in zip(new, _encoded([*new.values()], tokenizer), strict=True):
        if len(one) <= longest[0] and len(other) <= longest[1]:
            varied[index], lengths[index] = (np.array(one), np.array(other)), (len(one), len(other))
    is_spelt_by_digit = sorted(digits.values()) == [b"%d" % digit for digit in range(10)]
    return VariedPairs(
        **vars(pairs) | {"lengths": lengths},
        varied=varied,
        with_numbers=frozenset(with_numbers if "0" in numbers.forms else ()),
        digits=[id for id in digits if digits[id] != b"0"] if is_spelt_by_digit else [],
        new_ids=np.arange(tokenizer.vocab_size),
    )


class Numbers:
    """Teaches a model to copy numbers, except in the forms that its corpus converts."""

    def __init__(self, pairs: Iterable[Pair]) -> None:
        self.examples: list[Pair] = []  # of the corpus, with the same numbers on both sides
        copied: Counter[str] = Counter()
        converted: Counter[str] = Counter()
        for pair in pairs:
            wanted, written = map(NUMBER.findall, pair)
            for number in wanted if written else ():
                form = regex.sub(r"\d+", "0", number)
                (copied if number in written else converted)[form] += 1
            if wanted and sorted(wanted) == sorted(written):
                self.examples.append(pair)
        self.converted = {
            form for form in converted if converted[form] >= max(LEAST_CONVERTED, copied[form] / 4)
        }
        self.forms = {form: weight for form, weight in FORMS.items() if form not in self.converted}

    def added(self, pair: Pair, links: Sequence[Pair], random: Random) -> Pair:
        """Numbers at linked words; or in the pair's stead, an example with other numbers."""
        if "0" not in self.forms:
            return pair
        if self.examples and random.random() < min(0.25, len(self.examples) / 100):
            pair, links = random.choice(self.examples), []
        if own := NUMBER.findall(pair[0]):
            new = {
                it: self._drawn(random) for it in own if regex.sub(r"\d+", "0", it) in self.forms
            }
            source, target = (NUMBER.sub(lambda it: new.get(it[0], it[0]), text) for text in pair)
            return (source, target) if own == NUMBER.findall(pair[1]) else pair
        edits = [
            self._drawn(random) + random.choice(["", " WORD", " WORD"])
            for _ in range(random.choice([1, 1, 2]))
        ]
        return _at_links(pair, links, edits, random)

    def _drawn(self, random: Random) -> str:
        def digits(*counts: int) -> str:  # people write many zeros, and many digits twice
            pool = "0123456789" + random.choice(["", "", "0" * 10, random.choice("123456789") * 6])
            return "".join(random.choices(pool, k=random.choice(counts)))

        def whole(*counts: int) -> str:
            return random.choice("1123456789") + digits(*counts)[1:]

        (form,) = random.choices([*self.forms], [*self.forms.values()])
        if form == "0":
            year = str(random.randrange(1800, 2050))
            return year if random.random() < 0.15 else whole(1, 2, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8)
        if form == "0,0":
            return ",".join([whole(1, 2, 3), *(digits(3) for _ in range(random.choice([1, 1, 2])))])
        if form == "0:0":
            return f"{random.randrange(24)}:{random.randrange(60):02}"
        if form.endswith(".0"):
            units = "0" if random.random() < 0.15 else whole(1, 1, 1, 2, 2, 3, 4)
            return form.removesuffix("0.0") + f"{units}.{digits(1, 1, 2, 2, 3, 4)}"
        return regex.sub("0", lambda _: whole(1, 2, 2, 3), form)


def _rewrites_a_number(pair: Pair) -> bool:
    wanted, written = map(NUMBER.findall, pair)
    return sorted(wanted) != sorted(written)


def _encoded(texts: Sequence[Pair], tokenizer: Tokenizer) -> list[tuple[list[int], list[int]]]:
    sources, targets = ([pair[side] for pair in texts] for side in (0, 1))
    return list(zip(tokenizer.encode(sources), tokenizer.encode(targets, True), strict=True))


def _texts(pairs: TokenizedPairs, indices: Sequence[int], tokenizer: Tokenizer) -> dict[int, Pair]:
    """Those of these pairs that are language, and that the tokenizer gives back unchanged."""
    bare = tokenizer.bare
    prefix = bare.decode(tokenizer.encode([""])[0]).strip()
    ids = [(source.tolist(), target.tolist()) for source, target in (pairs[i] for i in indices)]
    texts = [
        (bare.decode(source).strip().removeprefix(prefix).lstrip(), tokenizer.decode(target))
        for source, target in ids
    ]
    return {
        index: pair
        for index, pair, old, new in zip(
            indices, texts, ids, _encoded(texts, tokenizer), strict=True
        )
        if old == new and any(map(str.isalpha, pair[0]))
    }


def _retyped(source: str, stand_ins: StandIns, random: Random) -> str:
    source = regex.sub(r'"(.*?)"', r"“\1”", source.translate(OTHER_QUOTES), count=1)
    if random.random() < 0.6:
        source = FULL_STOP.sub("", source)
    recased = random.choices([source, source.lower(), source.upper()], [15, 4, 1])[0]
    is_intact = stand_ins.pattern.findall(recased) == stand_ins.pattern.findall(source)
    return recased if is_intact else source


def _with_stand_ins(pair: Pair, links: Sequence[Pair], stand_ins: StandIns, random: Random) -> Pair:
    """Stand-ins replace, enclose or precede linked words."""
    enclosing = "NAME WORD NAME" if stand_ins.is_word else "NAMEWORDNAME"
    forms = [enclosing, "NAME", "NAME WORD"]
    edits = random.choices(forms, [25, 60, 15], k=random.choice([1, 1, 1, 2, 2, 3]))
    # Most sentences begin at the first stand-in, but the later ones must be learnt too.
    spare = len(stand_ins.names) - "".join(edits).count("NAME")
    names = iter(stand_ins.names[random.choice([0, random.randint(0, spare)]) :])
    edits = [regex.sub("NAME", lambda _: next(names), edit) for edit in edits]
    return _at_links(pair, links, edits, random)


def _at_links(pair: Pair, links: Sequence[Pair], edits: list[str], random: Random) -> Pair:
    """Make the edits, in the source's order, at linked words. With no link, one ends the pair."""
    source, target = pair
    places = [(_only(one, source), _only(other, target)) for one, other in links]
    places = [place for place in places if all(place)]
    if not places or random.random() < 0.05:
        last = edits[0].partition("WORD")[0].strip()
        return _ending_with(last, source), _ending_with(last, target)
    # Longer words are preferred, or most would be pronouns.
    places.sort(key=lambda place: random.random() * (place[0][0] - place[0][1]))
    chosen = sorted(places[: len(edits)])
    one, other = (
        _edited(text, [(place[side], edit) for place, edit in zip(chosen, edits, strict=False)])
        for side, text in enumerate(pair)
    )
    return (one, other) if one and other else pair


def _ending_with(span: str, text: str) -> str:
    return ENDING.sub(_gap(text) + span + r"\g<0>", text, count=1)


def _gap(text: str) -> str:
    return " " if " " in text else ""


def _edited(text: str, edits: list[tuple[tuple[int, ...], str]]) -> str | None:
    """`text` with each stretch replaced, where WORD stands for what was there. None if two meet."""
    gap, done = _gap(text), len(text)
    for (start, end), new in sorted(edits, reverse=True):
        if end >= done and done < len(text):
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


def _lexicon(pairs: TokenizedPairs, sample: Sequence[int], tokenizer: Tokenizer) -> dict[int, Pair]:
    """For a source token that is a word, that word and its translation, if that is clear.

    That is the target token with the highest Dice coefficient: twice the pairs that hold both,
    over the pairs that hold the one plus those that hold the other.
    """
    from scipy.sparse import csr_array

    bare, (prefix,) = tokenizer.bare, tokenizer.encode([""])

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
        one, other = (bare.decode([ids[link]]).strip() for ids in (both.row, both.col))
        if all(regex.fullmatch(r"[\p{L}\p{M}]+", word) for word in (one, other)):
            lexicon[int(both.row[link])] = one, other
    return {token: link for token, link in lexicon.items() if token not in prefix}

"""Searching for the translations of sentences. What the model writes is never rewritten.

If the best hypothesis loops, or all of them make up a span, the search runs again with a ban on the
cause. A stand-in that the model leaves out goes where the model scores it best.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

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
SIGN = regex.compile(r"(?i:www)|^X(?=[0-9])|\uFE0F|[^\w\s.:#*+\-]")  # every span needs one
NUMBER = regex.compile(rb"\W*\d[\W\d]*")


@dataclass
class Draft:
    """One translation of one sentence, with stand-ins for its spans."""

    text: str
    score: float
    hypothesis: Hypothesis
    warnings: list[str]
    invented: list[str]  # the spans that the model made up
    is_whole: bool  # whether it has text, in which the model put each stand-in in a sound place


@dataclass(eq=False)
class Sentence:
    """What a model is asked, and in the end its answers, best first."""

    text: str
    ids: list[int]
    placing: Placing | None  # if it has spans
    translates: bool
    seed: int
    no_repeat_ngram: int | None = None
    beam: int = 1
    banned: frozenset[int] = frozenset()
    drafts: list[Draft] = field(default_factory=list)


class Searcher:
    """It searches with one engine and one set of options, and chooses among the hypotheses."""

    def __init__(
        self, engine: Engine, tokenizer: Tokenizer, search: SearchConfig, config: TextConfig
    ) -> None:
        self.engine, self.tokenizer, self.search, self.config = engine, tokenizer, search, config
        vocabulary, names = tokenizer.vocabulary(target=True), stand_ins_for(tokenizer).names
        self._reserved = {name: vocabulary[name] for name in names if name in vocabulary}

    def translate(self, sentences: Sequence[Sentence]) -> None:
        """Give each sentence its `drafts`: at most `n_best`, each with every stand-in once."""
        for sentence in sentences:
            sentence.beam, sentence.no_repeat_ngram = self.search.beam, self._ngram_ban(sentence)
            if sentence.translates or sentence.placing:
                absent = (id for name, id in self._reserved.items() if name not in sentence.text)
                sentence.banned = frozenset(absent)

        waiting = list(sentences)
        while waiting:  # a sentence only comes back with a new ban, or once for a wider beam
            groups = defaultdict(list)
            for sentence in waiting:
                groups[sentence.no_repeat_ngram, sentence.beam].append(sentence)
            waiting = []
            for (ngram, beam), group in groups.items():
                search = replace(self.search, no_repeat_ngram=ngram, beam=beam, n_best=beam)
                sources, banned = [it.ids for it in group], [it.banned for it in group]
                found = self.engine.search(sources, search, banned, [it.seed for it in group])
                waiting += compress(group, map(self._retry, group, found))
        self._place_lacking(sentences)

    def _retry(self, sentence: Sentence, hypotheses: list[Hypothesis]) -> bool:
        """Take the best drafts, or else change the sentence's search and return true."""
        can_ban_loops = not sentence.no_repeat_ngram or sentence.no_repeat_ngram > LOOP_NGRAM
        if can_ban_loops and self._loops(hypotheses[0], sentence):
            sentence.no_repeat_ngram = LOOP_NGRAM
            return True

        numbers = numbers_of(sentence.text) if sentence.translates else []
        checked = [number for number in numbers if len(number) > 1]  # one digit is like a word
        if checked and self.config.copies_numbers:
            copies = self._likely_copies(hypotheses, numbers)
            if not copies and 1 < sentence.beam == self.search.beam:
                sentence.beam *= 2
                return True
            hypotheses = copies + [each for each in hypotheses if each not in copies]

        drafts, whole = [], []
        for hypothesis in hypotheses:
            drafts.append(self._draft(hypothesis, sentence, checked))
            whole = [draft for draft in drafts if draft.is_whole and not draft.invented]
            if len(whole) == self.search.n_best:
                break
        sound = whole or [draft for draft in drafts if not draft.invented]
        sentence.drafts = (sound or drafts)[: self.search.n_best]
        bans = set() if sound else self._tokens_of_inventions(drafts) - sentence.banned
        sentence.banned |= bans
        return bool(bans)

    def _draft(self, hypothesis: Hypothesis, sentence: Sentence, numbers: list[str]) -> Draft:
        raw = SLOT.sub("", " ".join(written(self.tokenizer, hypothesis.ids).splitlines())).strip()
        placing = sentence.placing
        text = placing.allowed(raw) if placing else raw
        invented = []
        if self.config.copies_spans and sentence.translates:
            plain = placing.without_stand_ins if placing else str
            invented = find_invented(plain(text), plain(sentence.text))

        warnings = []
        if isinstance(hypothesis, Cut):
            warnings.append("the translation was cut at the limit on its length")
        if self.tokenizer.unknown_id(target=True) in hypothesis.ids:
            warnings.append("a character is missing, since the model's vocabulary lacks it")
        if not raw:
            warnings.append("the model wrote nothing")
        if lost := [number for number in numbers if number not in numbers_of(raw)]:
            warnings.append(f"check the number {excerpt(lost[0])}, which was not copied")
        if invented:
            warnings.append(f"the model made up {excerpt(invented[0])}")
        is_whole = (text == raw and not placing.lacking(raw)) if placing else bool(raw)
        return Draft(text, hypothesis.score, hypothesis, warnings, invented, is_whole)

    def _place_lacking(self, sentences: Sequence[Sentence]) -> None:
        """Each round scores every place for one more stand-in of each draft, all in one batch."""
        limit = self.engine.config.max_length
        waiting = [(it.ids, it.placing, own) for it in sentences if it.placing for own in it.drafts]
        while waiting := [each for each in waiting if each[1].lacking(each[2].text)]:
            options, pairs = [], []
            for source, placing, draft in waiting:
                name = placing.lacking(draft.text)[0]
                hidden = excerpt(placing.spans.reveal(placing.groups[name].slots))
                draft.warnings.append(f"the model left out {hidden}; check where it was put")
                texts = placing.insertions(draft.text, name)
                options += [(draft, text) for text in texts]
                pairs += [(source, ids[:limit]) for ids in self.tokenizer.encode(texts, True)]
            totals = self.engine.score(pairs, self.search)
            # From worst to best, so that each draft is left with its best; the first wins a tie.
            for index in sorted(range(len(pairs)), key=lambda index: (totals[index], -index)):
                draft, text = options[index]
                length = len(pairs[index][1])
                draft.text, draft.score = text, totals[index] / length**self.search.length_penalty

    def _likely_copies(self, hypotheses: list[Hypothesis], numbers: list[str]) -> list[Hypothesis]:
        """A length penalty favours 18666 over 1866, so a likely copy of the numbers wins."""
        totals = [it.score * len(it.ids) ** self.search.length_penalty for it in hypotheses]
        return [
            each
            for each, total in zip(hypotheses, totals, strict=True)
            if total >= totals[0] - NUMBER_MARGIN
            and numbers_of(written(self.tokenizer, each.ids)) == numbers
        ]

    def _tokens_of_inventions(self, drafts: list[Draft]) -> set[int]:
        """The tokens that hold a sign of an invented span, or with which the model spelt one."""
        spans = (span for draft in drafts for span in draft.invented)
        signs = {sign.encode() for span in spans for sign in SIGN.findall(span)[:1]}
        used = {id for draft in drafts for id in draft.hypothesis.ids}
        writable = range(self.tokenizer.output_vocab_size or self.tokenizer.vocab_size)
        tokens = self.tokenizer.token_bytes(writable, target=True)
        found = {id for sign in signs for id, token in enumerate(tokens) if sign in token}
        for id in used.intersection(writable):
            if (piece := tokens[id].strip(b" ")) and any(piece in sign for sign in signs):
                found.add(id)
        found -= set(self._reserved.values())
        # Tokens such as </s> and >>de<< hold signs, but they are not text. A token of under
        # 4 bytes that decodes to nothing is a part of a character.
        return {id for id in found if self.tokenizer.decode([id]) or len(tokens[id]) < 4}

    def _loops(self, hypothesis: Hypothesis, sentence: Sentence) -> bool:
        """Whether it repeats itself until it is cut, or far more than its source does."""
        ids = hypothesis.ids
        if isinstance(hypothesis, Cut):
            return bool(repeated_ngrams(ids, LOOP_NGRAM))
        if not sentence.translates or not _stutters(ids):
            return False
        if _stutters(sentence.ids) and len(ids) <= 1.5 * len(sentence.ids):
            return False
        tokens = zip(ids, self.tokenizer.token_bytes(ids, target=True), strict=True)
        return _stutters([id for id, token in tokens if not token.isdigit()])  # 1000000 is no loop

    def _ngram_ban(self, sentence: Sentence) -> int | None:
        """The ban on repeats, loosened until the source's own numbers, such as 1000000, obey it."""

        def is_number(ids: Ids) -> bool:
            return bool(NUMBER.fullmatch(b"".join(self.tokenizer.token_bytes(ids))))

        ngram = self.search.no_repeat_ngram
        if ngram and DIGIT.search(sentence.text):
            while any(map(is_number, repeated_ngrams(sentence.ids, ngram))):
                ngram *= 2  # each value costs a compile
        return ngram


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


def repeated_ngrams(ids: Ids, n: int) -> list[Ids]:
    """The runs of `n` tokens that come more than once."""
    counts = Counter(tuple(ids[start : start + n]) for start in range(len(ids) - n + 1))
    return [ngram for ngram, count in counts.items() if count > 1]

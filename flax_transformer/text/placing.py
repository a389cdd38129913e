"""A sentence's spans, on their way through a model as stand-ins.

Whatever the model writes, each span comes out once and the markup stays nested: a stand-in counts
only where it is allowed, and one that is lacking is offered only the places where it would count.
"""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import regex

from flax_transformer.data.tokenizing.stand_ins import StandIns
from flax_transformer.data.variation import UNSPACED
from flax_transformer.text.spans import SLOT_OF, SLOTS, WORD, Masked, Span, nesting
from flax_transformer.text.splitting import STOP

MOST_PLACES = 24  # that are offered for one stand-in

# Spans that touch, or have only a sign between them, as in {dir}/{name}.txt.
NEIGHBOURS = regex.compile(
    rf"(?:[{SLOTS}]|(?<={WORD})[/\\.:_|\-]{{1,3}}(?={WORD})|(?<={WORD})\.[a-z]{{2,4}}\b)+"
)
UNSPACED_LETTER = regex.compile(f"[{UNSPACED}]")
# What a stand-in may stand beside, but never inside: a number, a word, or an unspaced letter.
UNIT = (
    rf"[\-−]?\d++(?:[.,:]\d++)*+%?|(?=[{UNSPACED}])\X"
    rf"|[\w--[{UNSPACED}]]++(?:['’\-][\w--[{UNSPACED}]]++)*+"
)
JOINS = regex.compile(r"[\p{LC}0-9]{2}")  # two characters that would read as one word


class Group(NamedTuple):
    """Spans that touch each other, and so share a stand-in, and the characters on each side."""

    spans: Sequence[Span]
    before: str
    after: str

    @property
    def opens(self) -> bool:
        return self.spans[-1].kind == "open"

    @property
    def clings_left(self) -> bool:
        return self.spans[0].kind == "close" and not self.before.isspace()

    @property
    def clings_right(self) -> bool:
        return self.opens and not self.after.isspace()


def count_groups(sentence: Masked) -> int:
    return len(NEIGHBOURS.findall(sentence.text))


class Placing:
    """`source` is what the model reads, and `groups` says what each stand-in hides."""

    def __init__(self, sentence: Masked, stand_ins: StandIns) -> None:
        self.groups: dict[str, Group] = {}
        self._stand_ins, self._pattern = stand_ins, stand_ins.pattern
        text, spans = sentence.text, iter(sentence.spans)

        def stand_in(run: regex.Match) -> str:
            name = stand_ins.names[len(self.groups)]
            start, end = run.span()
            before, after = text[max(start - 1, 0) : start], text[end : end + 1]
            own = [next(spans) if each in SLOTS else Span(each) for each in run[0]]
            self.groups[name] = Group(own, before, after)
            left = " " if stand_ins.is_word and before.isalnum() else ""
            right = " " if stand_ins.is_word and after.isalnum() else ""
            return left + name + right

        self.source = NEIGHBOURS.sub(stand_in, text)
        self._markup = [name for name, group in self.groups.items() if nesting(group.spans)]
        self._after_stop = self._pattern.findall(self.source, self._final_stop(self.source))

    def without_stand_ins(self, text: str) -> str:
        return self._pattern.sub(" ", text)

    def lacking(self, text: str) -> list[str]:
        present = self._pattern.findall(text)
        return [name for name in self.groups if name not in present]

    def allowed(self, text: str) -> str:
        """`text` without the stand-ins that are unknown, repeated or out of place."""
        stop = self._final_stop(text)
        kept: dict[str, regex.Match] = {}
        for match in self._pattern.finditer(text):
            name = match[0]
            may_follow_stop = name in self._markup or name in self._after_stop
            if name in self.groups and (match.start() < stop or may_follow_stop):
                kept.setdefault(name, match)
        if not self._is_nested([kept[name] for name in kept if name in self._markup]):
            kept = {name: kept[name] for name in kept if name not in self._markup}

        starts = {match.start() for match in kept.values()}
        for match in reversed([*self._pattern.finditer(text)]):
            if match.start() not in starts:
                left, right = text[: match.start()], text[match.end() :]
                text = (left if right[:1].isalnum() else left.removesuffix(" ")) + right
        return text.strip()

    def insertions(self, text: str, name: str) -> list[str]:
        """`text`, which is `allowed`, with the first `lacking` stand-in at each place for it."""
        words = text[: self._final_stop(text)]
        units = list(regex.finditer(f"{self._pattern.pattern}|{UNIT}", words, flags=regex.V1))
        places = sorted({place for unit in units for place in unit.span()}) or [0]
        if name in self._markup:
            starts = [unit.start() for unit in units if unit[0] not in self._markup]
            places = self._places_for_markup(text, name, places, starts)
        found = list(dict.fromkeys(self._inserted(text, place, name) for place in places))
        return found[:: len(found) // MOST_PLACES + 1]

    def _places_for_markup(
        self, text: str, name: str, places: list[int], words: list[int]
    ) -> list[int]:
        """Markup is placed in the source's order, so it is sure to be nested.

        If there are enough `words`, which are where each begins, every pair gets some.
        """
        index = self._markup.index(name)
        previous = self._markup[index - 1] if index else ""
        low = text.index(previous) + len(previous)
        places = [place for place in places if place >= low] or [low]
        if previous and self.groups[previous].opens:
            places = [it for it in places if any(low <= word < it for word in words)] or places
        needed = sum(self.groups[later].opens for later in self._markup[index:])
        roomy = [place for place in places if sum(word >= place for word in words) >= needed]
        return roomy or places[:1]

    def restored(self, text: str) -> Masked:
        """`text`, which holds each stand-in once, with the spans in their places."""
        groups = [self.groups[name] for name in self._pattern.findall(text)]
        between = self._pattern.split(text)
        for index, group in enumerate(groups):
            left, right = between[index : index + 2]
            # A space just inside a pair of tags belongs outside it.
            if group.clings_left and left.endswith(" "):
                left, right = left.rstrip(), _spaced(right)
            if group.clings_right and right.startswith(" "):
                left, right = _spaced(left[::-1])[::-1], right.lstrip()
            # A span must not run into a word, as it then would be another URL or name.
            first, last = group.spans[0], group.spans[-1]
            previous = groups[index - 1].spans[-1] if index and not left else None
            if previous and previous.kind == first.kind == "word":
                left = "" if UNSPACED_LETTER.search(previous.text[-1:] + first.text[:1]) else " "
            elif first.kind == "word" and _joins(left, first.text):
                left += "" if _joins(group.before, first.text) else " "
            if last.kind == "word" and _joins(last.text, right):
                right = right if _joins(last.text, group.after) else " " + right
            between[index : index + 2] = left, right
        slots = ["".join(SLOT_OF[span.kind] for span in group.spans) for group in groups]
        text = "".join(chain(*zip(between, [*slots, ""], strict=True)))
        return Masked(text, [span for group in groups for span in group.spans])

    def _is_nested(self, markup: list[regex.Match]) -> bool:
        """Whether all of the markup is there, nested as in the source, and with no pair empty."""
        for one, other in pairwise(markup):
            is_pair = self.groups[one[0]].opens and self.groups[other[0]].spans[0].kind == "close"
            if is_pair and not one.string[one.end() : other.start()].strip():
                return False
        written = [span for match in markup for span in self.groups[match[0]].spans]
        given = [span for name in self._markup for span in self.groups[name].spans]
        return nesting(written) == nesting(given)

    def _inserted(self, text: str, place: int, name: str) -> str:
        left, right, group = text[:place], text[place:], self.groups[name]
        is_word = self._stand_ins.is_word
        if is_word or not UNSPACED_LETTER.search(left[-2:] + right[:2]):
            if regex.search(r"[\w}]$", left) and (is_word or not group.clings_left):
                left += " "
            if regex.match(r"[\w{\-−]", right) and (is_word or not group.clings_right):
                right = " " + right
        return left + name + right

    def _final_stop(self, text: str) -> int:
        """Where the punctuation that ends the last words is, or else the end of the text."""
        blanked = self._pattern.sub(lambda match: " " * len(match[0]), text)
        ending = regex.match(r"(?r)\W*", blanked).start()
        stop = regex.search(STOP, blanked, pos=ending)
        return stop.start() if stop else len(text)


def _spaced(text: str) -> str:
    return " " + text if text[:1].isalnum() and not UNSPACED_LETTER.match(text) else text


def _joins(left: str, right: str) -> bool:
    return JOINS.fullmatch(left[-1:] + right[:1]) is not None

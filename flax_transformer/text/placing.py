"""A sentence's spans, on their way through a model as stand-ins.

Whatever the model writes, each span comes out once and the markup stays nested: a stand-in counts
only where it is allowed, and one that is lacking is offered only the places where it would count.
"""

from collections.abc import Sequence
from itertools import chain, pairwise, takewhile
from typing import NamedTuple

import regex

from flax_transformer.data.tokenizing.stand_ins import StandIns
from flax_transformer.data.variation import UNSPACED
from flax_transformer.text.spans import SLOT_OF, SLOTS, Masked, Span, nesting
from flax_transformer.text.splitting import STOP

MOST_PLACES = 24  # that are offered for one stand-in

NEIGHBOURS = regex.compile(f"[{SLOTS}]+")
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
    def is_markup(self) -> bool:
        return bool(nesting(self.spans))

    @property
    def clings_left(self) -> bool:
        return self.spans[0].kind == "close" and not self.before.isspace()

    @property
    def clings_right(self) -> bool:
        return self.spans[-1].kind == "open" and not self.after.isspace()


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
            self.groups[name] = Group([next(spans) for _ in run[0]], before, after)
            left = " " if stand_ins.is_word and before.isalnum() else ""
            right = " " if stand_ins.is_word and after.isalnum() else ""
            return left + name + right

        self.source = NEIGHBOURS.sub(stand_in, text)
        self._markup = [name for name, group in self.groups.items() if group.is_markup]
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
        for name in self._misnested([kept[name] for name in kept if name in self._markup]):
            del kept[name]

        starts = {match.start() for match in kept.values()}
        for match in reversed([*self._pattern.finditer(text)]):
            if match.start() not in starts:
                left, right = text[: match.start()], text[match.end() :]
                text = (left if right[:1].isalnum() else left.removesuffix(" ")) + right
        return text.strip()

    def insertions(self, text: str, name: str) -> list[str]:
        """`text`, which is `allowed`, with this stand-in at each of the places where it may go."""
        group, stop = self.groups[name], self._final_stop(text)
        present = {match[0]: match for match in self._pattern.finditer(text)}
        units = regex.finditer(f"{self._pattern.pattern}|{UNIT}", text[:stop], flags=regex.V1)
        places = sorted({place for unit in units for place in unit.span()}) or [0]
        if group.is_markup:  # in the source's order, markup is sure to be nested
            index = self._markup.index(name)
            earlier = [present[it].end() for it in self._markup[:index] if it in present]
            later = [present[it].start() for it in self._markup[index:] if it in present]
            low, high = max(earlier, default=0), min(later, default=len(text))
            # A pair should hold something, and so should those that are still to be placed.
            unplaced = takewhile(lambda it: it not in present, self._markup[index:])
            if group.spans[0].kind == "close":
                places = [place for place in places if text[low:place].strip()]
            if any(self.groups[it].spans[-1].kind == "open" for it in unplaced):
                places = [place for place in places if text[place : min(high, stop)].strip()]
            places = [place for place in places if low <= place <= high] or [
                max(low, min(high, stop))
            ]
        found = list(dict.fromkeys(self._inserted(text, place, name) for place in places))
        return found[:: len(found) // MOST_PLACES + 1]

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
            previous = left or (groups[index - 1].spans[-1].text if index else "")
            if _runs_into(previous, first.text) and not _runs_into(group.before, first.text):
                left += " " if first.kind == "word" else ""
            if _runs_into(last.text, right) and not _runs_into(last.text, group.after):
                right = " " + right if last.kind == "word" else right
            between[index : index + 2] = left, right
        slots = ["".join(SLOT_OF[span.kind] for span in group.spans) for group in groups]
        text = "".join(chain(*zip(between, [*slots, ""], strict=True)))
        return Masked(text, [span for group in groups for span in group.spans])

    def _misnested(self, markup: list[regex.Match]) -> list[str]:
        """Nothing, if the markup is whole and nested. Else those out of the source's order."""
        names = [match[0] for match in markup]
        empty = [
            match[0]
            for one, other in pairwise(markup)
            if self.groups[one[0]].spans[-1].kind == "open"
            and self.groups[other[0]].spans[0].kind == "close"
            and not one.string[one.end() : other.start()].strip()
            for match in (one, other)
        ]
        written, given = (
            nesting(span for name in order for span in self.groups[name].spans)
            for order in (names, self._markup)
        )
        if written == given and not empty:
            return []
        misnested, last = [], -1
        for name in names:
            if name in empty or self._markup.index(name) < last:
                misnested.append(name)
            else:
                last = self._markup.index(name)
        return misnested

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


def _runs_into(left: str, right: str) -> bool:
    return JOINS.fullmatch(left[-1:] + right[:1]) is not None

"""A sentence's spans, on their way through a model as stand-ins.

Whatever the model writes, each span comes out once and the markup stays nested: a stand-in counts
only where it is allowed, and one that is lacking is offered only the places where it would count.
"""

from itertools import pairwise
from typing import NamedTuple

import regex

from flax_transformer.data.scripts import UNSPACED, UNSPACED_LETTER
from flax_transformer.data.tokenizing.stand_ins import StandIns
from flax_transformer.text.spans import CLOSE, OPEN, SLOTS, WORD, Spans, kind_of, nesting
from flax_transformer.text.splitting import STOP

MOST_PLACES = 24  # that are offered for one stand-in

# Spans that touch, or have only a sign between them, as in {dir}/{name}.txt, share a stand-in.
GROUP = regex.compile(
    rf"(?:[{SLOTS}]|(?<=[{WORD}])(?:[/\\.:_|+\-]{{1,3}}(?=[{WORD}])|\.[a-z]{{2,4}}\b))+"
)
# What a stand-in may stand beside, but never inside: a number, a word, or an unspaced letter.
UNIT = (
    rf"[\-−]?\d++(?:[.,:]\d++)*+%?|(?=[{UNSPACED}])\X"
    rf"|[\w--[{UNSPACED}]]++(?:['’\-][\w--[{UNSPACED}]]++)*+"
)
JOINS = regex.compile(r"[\p{LC}0-9]{2}")  # two characters that would read as one word


class Group(NamedTuple):
    """The slots that one stand-in hides, and the source's characters on each side of them."""

    before: str
    slots: str
    after: str

    @property
    def opens(self) -> bool:
        return kind_of(self.slots[-1]) == OPEN

    @property
    def clings_left(self) -> bool:
        return kind_of(self.slots[0]) == CLOSE and not self.before.isspace()

    @property
    def clings_right(self) -> bool:
        return self.opens and not self.after.isspace()


class Placing:
    """`source` is what the model reads for a masked sentence, and `groups` are its stand-ins."""

    def __init__(self, sentence: str, spans: Spans, stand_ins: StandIns) -> None:
        self.groups: dict[str, Group] = {}
        self.spans, self._pattern, self._is_word = spans, stand_ins.pattern, stand_ins.is_word

        def stand_in(group: regex.Match) -> str:
            name = stand_ins.names[len(self.groups)]
            before, after = sentence[: group.start()][-1:], sentence[group.end() :][:1]
            self.groups[name] = Group(before, group[0], after)
            left, right = (" " if self._is_word and it.isalnum() else "" for it in (before, after))
            return left + name + right

        self.source = GROUP.sub(stand_in, sentence)
        self._nesting = nesting(sentence)
        self._markup = [name for name, group in self.groups.items() if nesting(group.slots)]
        self._after_stop = self._pattern.findall(self.source, self._final_stop(self.source))

    def without_stand_ins(self, text: str) -> str:
        return self._pattern.sub(" ", text)

    def lacking(self, text: str) -> list[str]:
        present = self._pattern.findall(text)
        return [name for name in self.groups if name not in present]

    def allowed(self, text: str) -> str:
        """`text` without the stand-ins that are unknown, repeated or out of place."""
        stop, matches = self._final_stop(text), list(self._pattern.finditer(text))
        kept: dict[str, regex.Match] = {}
        for match in matches:
            may_follow_stop = match[0] in self._markup + self._after_stop
            if match[0] in self.groups and (match.start() < stop or may_follow_stop):
                kept.setdefault(match[0], match)
        if not self._is_nested([kept[name] for name in kept if name in self._markup]):
            kept = {name: kept[name] for name in kept if name not in self._markup}

        for match in reversed(matches):
            if match is not kept.get(match[0]):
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

    def restored(self, text: str) -> str:
        """`text`, which holds each stand-in once, with the slots in their places."""
        done, *stretches = self._pattern.split(text)
        for name, right in zip(self._pattern.findall(text), stretches, strict=True):
            before, slots, after = group = self.groups[name]
            # A space just inside a pair of tags belongs outside it.
            if group.clings_left and done.endswith(" "):
                done, right = done.rstrip(), _space_beside(right[:1]) + right
            if group.clings_right and right.startswith(" "):
                done, right = done + _space_beside(done[-1:]), right.lstrip()
            # A span must not run into a word, as it would then be another URL or name.
            if self._joins(done[-1:], slots[0]) and not self._joins(before, slots[0]):
                done += " "
            if self._joins(slots[-1], right[:1]) and not self._joins(slots[-1], after):
                right = " " + right
            done += slots + right
        return done

    def _joins(self, left: str, right: str) -> bool:
        """Whether two characters or slots would read as one word."""
        touching = self.spans[left].text[-1:] + self.spans[right].text[:1]
        if kind_of(left) == kind_of(right) == WORD:
            return not UNSPACED_LETTER.search(touching)
        return JOINS.fullmatch(touching) is not None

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

    def _is_nested(self, markup: list[regex.Match]) -> bool:
        """Whether all of the markup is there, nested as in the source, and with no pair empty."""
        for one, other in pairwise(markup):
            is_pair = self.groups[one[0]].opens and kind_of(self.groups[other[0]].slots[0]) == CLOSE
            if is_pair and not one.string[one.end() : other.start()].strip():
                return False
        return nesting("".join(self.groups[it[0]].slots for it in markup)) == self._nesting

    def _inserted(self, text: str, place: int, name: str) -> str:
        left, right, group = text[:place], text[place:], self.groups[name]
        if self._is_word or not UNSPACED_LETTER.search(left[-2:] + right[:2]):
            if regex.search(r"[\w}]$", left) and (self._is_word or not group.clings_left):
                left += " "
            if regex.match(r"[\w{\-−]", right) and (self._is_word or not group.clings_right):
                right = " " + right
        return left + name + right

    def _final_stop(self, text: str) -> int:
        """Where the punctuation that ends the last words is, or else the end of the text."""
        blanked = self._pattern.sub(lambda match: " " * len(match[0]), text)
        ending = regex.match(r"(?r)\W*", blanked).start()
        stop = regex.search(STOP, blanked, pos=ending)
        return stop.start() if stop else len(text)


def _space_beside(character: str) -> str:
    return " " if character.isalnum() and not UNSPACED_LETTER.match(character) else ""

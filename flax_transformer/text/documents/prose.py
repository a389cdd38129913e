"""What every adapter gives: edits that put prose to translate in the place of parts of the source.

The source's other characters are kept, and no parsed tree is written out again, so nothing but
the prose can change.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import regex

from flax_transformer.errors import InputError
from flax_transformer.text.spans import SLOT, Span, Spans

LINE_BREAK_OR_CONTROL = re.compile(r"[\0-\x08\n-\x1f\x85\u2028\u2029]")
TEMPLATE_TAG = r"\{\{[^{}]*\}\}|\{%[^{}]*%\}"  # as in Jekyll, Hugo and Django
SERVER_CODE = r"(?s:<\?(?:php|=|\s).*?(?:\?>|\Z)|<%(?:(?!<%).)*?%>)"  # PHP, ERB and JSP

# ICU messages, such as {n, plural, one {# book} other {# books}}. In them an apostrophe before a
# brace starts quoted text, and two apostrophes stand for one.
ICU_CHOICE = re.compile(r"\{\s*\w+\s*,\s*(plural|selectordinal|select)\s*,")
ICU_QUOTED = r"''|'[{}#](?:[^']|'')*+'"
ICU_SYNTAX = regex.compile(rf"{ICU_QUOTED}|(?<!&)#|\{{(?:{ICU_QUOTED}|[^{{}}]|(?R))*+\}}?")
DEEPEST = 20  # choices within choices

Rewrite = Callable[[str], str]


@dataclass(eq=False)
class Prose:
    """One segment: masked text, with its escapes undone, as a reader sees it."""

    text: str
    spans: Spans
    escape: Rewrite  # makes a translation safe for the format
    join: Callable[[Spans, str], str] = Spans.reveal  # puts its spans back in


Part = str | Prose


class Edit(NamedTuple):
    start: int
    end: int
    parts: list[Part]


def message(source: str, spans: Spans, read: Rewrite, escape: Rewrite) -> Prose:
    """The segment of a masked source that `read` unescapes. ICU's branches are segments too."""

    def branch(text: str, counts: bool, depth: int) -> Prose:
        """In a branch of a plural, which `counts`, the sign # stands for the number."""

        def hidden(syntax: regex.Match) -> str:
            if syntax[0] == "''" or (syntax[0] == "#" and not counts):
                return syntax[0][0]
            return spans.hide(spans.reveal(syntax[0]), parts=choice(syntax[0], counts, depth))

        def quoted(translation: str) -> str:
            """An apostrophe between letters means itself. Any other is doubled, as ICU advises."""
            text = re.sub(r"(?<!\w)'|'(?!\w)", "''", translation)
            return escape(re.sub(r"[{}#][{}#']*" if counts else r"[{}][{}']*", r"'\g<0>'", text))

        own, masked = Spans(), read(ICU_SYNTAX.sub(hidden, text))
        masked = SLOT.sub(lambda slot: own.hide(*spans[slot[0]]), masked)
        return Prose(own.paired(masked), own, quoted)

    def choice(text: str, counts: bool, depth: int) -> list[Part]:
        if not (head := ICU_CHOICE.match(text)):
            return []
        if depth == DEEPEST:
            raise InputError(f"an ICU message nests more than {DEEPEST} choices; simplify it")
        parts: list[Part] = []
        done = 0
        for body in ICU_SYNTAX.finditer(text, head.end(), len(text) - 1):
            if body[0].startswith("{"):
                parts.append(spans.reveal(text[done : body.start() + 1]))
                parts.append(branch(body[0][1:-1], counts or head[1] != "select", depth + 1))
                done = body.end() - 1
        return [*parts, spans.reveal(text[done:])]

    if ICU_CHOICE.search(source):
        return branch(source, counts=False, depth=0)
    return Prose(spans.paired(read(source)), spans, escape)


def all_prose(parts: Iterable[Part]) -> Iterator[Prose]:
    """The segments that have words to translate, with those inside spans."""
    for part in parts:
        if isinstance(part, Prose):
            if any(map(str.isalpha, part.text)):
                yield part
            for slot in SLOT.findall(part.text):
                yield from all_prose(part.spans[slot].parts)


def edits_for(start: int, end: int, parts: list[Part]) -> list[Edit]:
    """The edit, unless it has nothing to translate."""
    return [Edit(start, end, parts)] if any(all_prose(parts)) else []


def render(part: Part, translations: Mapping[Prose, str]) -> str:
    if isinstance(part, str):
        return part
    text = LINE_BREAK_OR_CONTROL.sub(" ", translations.get(part, ""))
    # An empty translation would lose the text, and a blank line ends a block in most formats.
    if not text.strip():
        text = LINE_BREAK_OR_CONTROL.sub(" ", part.text)
    written = Spans()
    for slot in SLOT.findall(text):
        source, *_, parts = part.spans[slot]
        written[slot] = Span("".join(render(inner, translations) for inner in parts) or source)
    return part.join(written, part.escape(text))

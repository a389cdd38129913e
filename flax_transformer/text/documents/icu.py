"""ICU messages, such as `{n, plural, one {# book} other {# books}}`. Each branch is a segment."""

import re
from collections.abc import Callable, Iterable
from functools import partial

import regex

from flax_transformer.errors import InputError
from flax_transformer.text.documents.parts import Escape, Markup, Part, Piece, Prose
from flax_transformer.text.spans import Span

CHOICE = re.compile(r"\{\s*\w+\s*,\s*(plural|selectordinal|select)\s*,")
# An apostrophe before a brace starts quoted text, and two apostrophes stand for one.
QUOTED = r"''|'[{}#](?:[^']|'')*+'"
SYNTAX = regex.compile(rf"{QUOTED}|#|\{{(?:{QUOTED}|[^{{}}]|(?R))*+\}}?")
DEEPEST = 20  # choices within choices


def prose(
    pieces: Iterable[Piece], escape: Escape, read: Callable[[str], list[Piece]] = lambda it: [it]
) -> Prose:
    """A segment whose text may hold ICU choices. `read` finds other spans in the text."""
    found: list[Piece] = []
    is_icu = False
    for piece in pieces:
        if isinstance(piece, Span):
            found.append(piece)
        elif CHOICE.search(piece):
            found += _message(piece, escape, read, counts=False, depth=0)
            is_icu = True
        else:
            found += read(piece)
    return Prose(found, partial(_escape, escape, False) if is_icu else escape)


def _message(text: str, escape: Escape, read: Callable, counts: bool, depth: int) -> list[Piece]:
    """In a branch of a plural, which `counts`, the sign # stands for the number."""
    pieces: list[Piece] = []
    literal, end = "", 0
    for match in SYNTAX.finditer(text):
        literal += text[end : match.start()]
        end = match.end()
        if match[0] == "''":
            literal += "'"
        elif match[0] == "#" and not counts:
            literal += "#"
        else:
            pieces += [*read(literal), _argument(match[0], escape, read, counts, depth)]
            literal = ""
    return pieces + read(literal + text[end:])


def _argument(text: str, escape: Escape, read: Callable, counts: bool, depth: int) -> Span:
    if not (choice := CHOICE.match(text)):
        return Markup(text, parts=[escape(text) if text != "#" else text])
    if depth == DEEPEST:
        raise InputError(f"an ICU message nests more than {DEEPEST} choices; simplify it")
    counts = counts or choice[1] != "select"
    parts: list[Part] = []
    end = 0
    for branch in SYNTAX.finditer(text, choice.end(), len(text) - 1):
        if branch[0].startswith("{"):
            pieces = _message(branch[0][1:-1], escape, read, counts, depth + 1)
            parts.append(escape(text[end : branch.start() + 1]))
            parts.append(Prose(pieces, partial(_escape, escape, counts)))
            end = branch.end() - 1
    return Markup(text, parts=[*parts, escape(text[end:])])


def _escape(escape: Escape, counts: bool, text: str) -> str:
    """An apostrophe between two letters means itself. Any other is doubled, as ICU advises."""
    text = re.sub(r"(?<!\w)'|'(?!\w)", "''", text)
    return escape(re.sub(r"[{}#][{}#']*" if counts else r"[{}][{}']*", r"'\g<0>'", text))

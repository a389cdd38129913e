"""What every adapter returns: a list of parts, each either text to keep or prose to translate.

Keeping the source's own characters, and not writing a parsed tree out again, means that nothing
but the prose can change.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import regex

from flax_transformer.text.spans import Span

Piece = str | Span  # a str is prose with its escapes undone, as a reader sees it
Escape = Callable[[str], str]

LINE_BREAK_OR_CONTROL = re.compile(r"[\0-\x08\n-\x1f\x85\u2028\u2029]")
TEMPLATE_TAG = r"\{\{[^{}]*\}\}|\{%[^{}]*%\}"  # as in Jekyll, Hugo and Django
SERVER_CODE = r"(?s:<\?(?:php|=|\s).*?(?:\?>|\Z)|<%(?:(?!<%).)*?%>)"  # PHP, ERB and JSP


def concatenate(pieces: Iterable[Piece]) -> str:
    return "".join(piece if isinstance(piece, str) else piece.text for piece in pieces)


@dataclass(frozen=True, eq=False)
class Prose:
    """One segment. `escape` makes its translated text safe, and `join` puts its spans back in."""

    pieces: list[Piece]
    escape: Escape
    join: Callable[[list[Piece]], str] = concatenate


Part = str | Prose | int  # an int is the offset in the source of the parts that follow it


@dataclass(frozen=True, eq=False)
class Markup(Span):
    """If it holds prose of its own, as an image holds its alt text, `parts` spell it out."""

    parts: Sequence[Part] = ()
    name: str = ""  # which an opening tag shares with its closing one


def has_letters(pieces: Iterable[Piece]) -> bool:
    return any(isinstance(piece, str) and any(map(str.isalpha, piece)) for piece in pieces)


def split_spans(pattern: str, text: str, unescape: Escape = str) -> list[Piece]:
    """Each match of `pattern` as a span, and the text between them as prose."""
    parts = regex.split(f"({pattern})", text, flags=regex.V1)
    return [Span(part) if index % 2 else unescape(part) for index, part in enumerate(parts) if part]


def paired(pieces: Iterable[Piece]) -> list[Piece]:
    """The same pieces, except that a tag with no partner among them becomes a mark."""
    result: list[Piece] = []
    unclosed: list[tuple[int, Markup]] = []
    for piece in pieces:
        if isinstance(piece, Markup) and piece.kind in ("open", "close"):
            if piece.kind == "close" and unclosed and unclosed[-1][1].name == piece.name:
                index, opening = unclosed.pop()
                result[index] = opening
            else:
                if piece.kind == "open":
                    unclosed.append((len(result), piece))
                piece = replace(piece, kind="mark")
        result.append(piece)
    return result


def all_prose(parts: Iterable[Part]) -> Iterator[Prose]:
    """The segments to translate, with those inside spans."""
    for part in parts:
        if isinstance(part, Prose):
            if has_letters(part.pieces):
                yield part
            for piece in part.pieces:
                if isinstance(piece, Markup):
                    yield from all_prose(piece.parts)


def render(parts: Iterable[Part], translations: Mapping[Prose, Sequence[Piece]]) -> str:
    def written(prose: Prose) -> str:
        translation = translations.get(prose, [])
        # An empty translation would lose the text, and a blank line ends a block in most formats.
        if not concatenate(translation).strip():
            translation = prose.pieces
        pieces: list[Piece] = []
        for piece in translation:
            if isinstance(piece, Markup) and piece.parts:
                pieces.append(Span(render(piece.parts, translations), piece.kind))
            elif isinstance(piece, str) and pieces and isinstance(pieces[-1], str):
                pieces[-1] += piece  # so that no markup can form across two pieces
            elif piece:
                pieces.append(piece)
        return prose.join([_escaped(piece, prose.escape) for piece in pieces])

    texts = (part for part in parts if not isinstance(part, int))
    return "".join(part if isinstance(part, str) else written(part) for part in texts)


def _escaped(piece: Piece, escape: Escape) -> Piece:
    return escape(LINE_BREAK_OR_CONTROL.sub(" ", piece)) if isinstance(piece, str) else piece

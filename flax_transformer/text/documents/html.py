"""HTML, as a whole page or a fragment. Each stretch of text and inline elements is a segment."""

import re
from collections.abc import Iterator, Sequence
from html import escape, unescape
from html.parser import HTMLParser
from itertools import groupby
from typing import Any, NamedTuple

from flax_transformer.errors import InputError
from flax_transformer.text.documents import icu
from flax_transformer.text.documents.parts import (
    SERVER_CODE,
    TEMPLATE_TAG,
    Markup,
    Part,
    Piece,
    has_letters,
    paired,
    split_spans,
)
from flax_transformer.text.spans import Span


def _names(names: str) -> set[str]:
    return set(names.split())


# Any other element ends a sentence.
INLINE = _names(
    "a abbr acronym b bdi bdo big br cite code data del dfn em font i img ins kbd mark math nobr "
    "q rb rp rt ruby s samp small span strike strong sub sup svg time tt u var wbr"
)
# These, and custom elements, are inline only if there are words around them.
CONTROLS = _names("button label output")
VOID = _names("area base br col embed hr img input link meta param source track wbr")
NOT_PROSE = _names("code kbd math pre rp rt samp script style svg textarea tt var")
# These elements need no end tag if one of those named comes next.
ENDED_BY = {
    "p": _names("blockquote dd div dl dt h1 h2 h3 h4 h5 h6 hr li ol p pre section table td tr ul"),
    "li": {"li"},
    "option": {"option", "optgroup"},
    "tr": {"tr", "tbody", "tfoot"},
    **{name: {"dt", "dd"} for name in ("dt", "dd")},
    **{name: {"td", "th", "tr", "tbody", "tfoot"} for name in ("td", "th")},
}
ATTRIBUTE = re.compile(r"""(?<![^\s"'/])([^\s/>=]++)\s*=\s*("[^"]*"|'[^']*'|[^\s>]+)""")
DEEPEST = 200  # open elements among which an end tag's partner is sought
SPACE = " \t\n\f"  # a no-break space is not among them

Elements = list[tuple[str, bool]]  # those still open, and whether each one's content is prose


class Token(NamedTuple):
    source: str
    kind: str  # text, open, close or mark
    name: str
    is_prose: bool
    start: int = 0


def html(text: str, elements: Elements | None = None) -> list[Part]:
    """`elements` carries the open ones from one block of HTML to the next, in Markdown."""
    tokens = tokenize(text, [] if elements is None else elements)
    custom = {token.name for token in tokens if "-" in token.name}
    return list(_parts(tokens, INLINE | CONTROLS | custom))


def tokenize(text: str, elements: Elements) -> list[Token]:
    parser = _Tokenizer(text, elements)
    try:
        # The parser takes quadratic time over tags that never end.
        tags, bracket, rest = _without_code(text).rpartition(">")
        parser.feed(tags + bracket + rest.replace("<", " "))
        parser.close()
    except AssertionError as error:  # which is how this parser refuses a declaration
        raise InputError(f"line {parser.getpos()[0]} is not valid HTML; mend it") from error
    ends = [start for start, _ in parser.found[1:]] + [len(text)]
    found = zip(parser.found, ends, strict=True)
    return [
        token._replace(source=text[start:end], start=start)
        for (start, token), end in found
        if end > start
    ]


def _without_code(text: str) -> str:
    """A server runs its code before the page is parsed, so signs in that code are not HTML."""
    return re.sub(SERVER_CODE, lambda code: re.sub(".", "_", code[0]), text)


def span_of(token: Token) -> Markup:
    """A tag, with its alt and title texts to translate."""
    parts: list[Part] = []
    end = 0
    tag = _without_code(token.source) if token.is_prose and token.name else ""
    for match in ATTRIBUTE.finditer(tag):
        if match[1].lower() in ("alt", "title"):
            quote = match[2][0] if match[2][0] in "\"'" else ""
            value = token.source[match.start(2) : match.end()].strip(quote)
            segment = icu.prose(_text(value), escape)
            if has_letters(segment.pieces):
                parts += [token.source[end : match.start(2)], quote or '"', segment, quote or '"']
                end = match.end()
    kind: Any = token.kind
    return Markup(token.source, kind, [*parts, token.source[end:]], token.name)


def _parts(tokens: Sequence[Token], inline: set[str]) -> Iterator[Part]:
    for is_inline, group in groupby(tokens, lambda token: not token.name or token.name in inline):
        run = list(group)
        if not is_inline or not _has_prose(run):
            for token in run:
                yield token.start
                yield from span_of(token).parts
        elif (names := (inline - INLINE) or (inline & {"a"})) and _lies_in(run, names | {"a"}):
            yield from _parts(run, inline - names)
        else:
            yield from _segment(run)


def _has_prose(tokens: Sequence[Token]) -> bool:
    texts = (token.source for token in tokens if token.kind == "text" and token.is_prose)
    return any(has_letters(_text(text)) for text in texts)


def _lies_in(tokens: Sequence[Token], names: set[str]) -> bool:
    """Links or buttons with no words between them, as in a menu, do not make a sentence."""
    depth = 0
    for token in tokens:
        if token.name in names:
            depth = max(depth + {"open": 1, "close": -1}.get(token.kind, 0), 0)
        elif not depth and _has_prose([token]):
            return False
    return True


def _segment(tokens: list[Token]) -> list[Part]:
    """The white space around it is the page's layout, and stays as it is."""
    source = "".join(token.source for token in tokens)
    before = source[: len(source) - len(source.lstrip(SPACE))]
    after = source[len(source.rstrip(SPACE)) :]
    tokens[0] = tokens[0]._replace(source=tokens[0].source.lstrip(SPACE))
    tokens[-1] = tokens[-1]._replace(source=tokens[-1].source.rstrip(SPACE))

    pieces: list[Piece] = []
    for is_prose, group in groupby(tokens, lambda token: token.is_prose):
        if is_prose:
            for token in group:
                pieces += _text(token.source) if token.kind == "text" else [span_of(token)]
        else:
            pieces.append(Span("".join(token.source for token in group)))
    start = tokens[0].start
    end = start + len(source) - len(after)
    return [start, before, start + len(before), icu.prose(paired(pieces), _escape), end, after]


def _text(source: str) -> list[Piece]:
    def as_read(text: str) -> str:
        text = re.sub(r"&(?=\w+=)", "&amp;", text)  # as in a URL's ?a=1&copy=2
        return unescape(re.sub(f"[{SPACE}]+", " ", text))

    pieces: list[Piece] = []
    for piece in split_spans(SERVER_CODE, source):
        if isinstance(piece, Span):
            pieces.append(Span(piece.text, "mark"))  # statements must keep their order
        elif icu.CHOICE.search(piece):
            pieces.append(as_read(piece))
        else:
            pieces += split_spans(TEMPLATE_TAG, piece, as_read)
    return pieces


def _escape(text: str) -> str:
    """XHTML does not define &nbsp;, but every page can hold its number."""
    return escape(text, quote=False).replace("\xa0", "&#160;")


class _Tokenizer(HTMLParser):
    """Notes where each token starts, and whether it lies in prose."""

    def __init__(self, text: str, elements: Elements) -> None:
        super().__init__()
        self.elements = elements
        self.line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self.found: list[tuple[int, Token]] = [(0, Token("", "mark", "", True))]

    def add(self, kind: str, name: str = "", is_prose: bool | None = None) -> None:
        line, column = self.getpos()
        is_prose = in_prose(self.elements) if is_prose is None else is_prose
        if kind != "text" or self.found[-1][1].kind != "text":  # a lone < does not end a text
            self.found.append(
                (self.line_starts[line - 1] + column, Token("", kind, name, is_prose))
            )

    def handle_starttag(self, tag: str, attrs: list, is_empty: bool = False) -> None:
        while self.elements and tag in ENDED_BY.get(self.elements[-1][0], ()):
            self.elements.pop()
        values = {name: (value or "").lower() for name, value in attrs}
        if values.get("translate") == "no" or "notranslate" in values.get("class", "").split():
            is_prose = False
        elif values.get("translate") in ("yes", ""):
            is_prose = tag not in ("script", "style")
        else:
            is_prose = in_prose(self.elements) and tag not in NOT_PROSE
        if is_empty or tag in VOID:
            self.add("mark", tag, is_prose)
        else:
            self.add("open", tag, is_prose)
            self.elements.append((tag, is_prose))

    def handle_startendtag(self, tag: str, attrs: list) -> None:
        self.handle_starttag(tag, attrs, is_empty=True)

    def handle_endtag(self, tag: str) -> None:
        for depth in reversed(range(len(self.elements))[-DEEPEST:]):
            if self.elements[depth][0] == tag:
                self.add("close", tag, self.elements[depth][1])
                del self.elements[depth:]
                return
        self.add("mark", tag)

    def handle_data(self, data: str) -> None:
        self.add("text")

    def handle_comment(self, data: str) -> None:
        self.add("mark")

    handle_decl = handle_pi = unknown_decl = handle_comment  # type: ignore[assignment]


def in_prose(elements: Elements) -> bool:
    return not elements or elements[-1][1]

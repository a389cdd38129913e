"""HTML, as a whole page or a fragment. Each stretch of text and inline elements is a segment."""

import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape, unescape
from html.parser import HTMLParser
from itertools import groupby, pairwise
from typing import NamedTuple

from flax_transformer.errors import InputError
from flax_transformer.text.documents.prose import (
    SERVER_CODE,
    TEMPLATE_TAG,
    Edit,
    Part,
    Prose,
    Rewrite,
    edits_for,
    message,
)
from flax_transformer.text.spans import CLOSE, MARK, OPEN, Spans, word_or_mark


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
    """Text, if it has no `kind`, and otherwise a span."""

    source: str
    kind: str = ""
    name: str = ""
    parts: Sequence[Part] = ()
    is_prose: bool = True  # whether it lies in an element that is translated
    start: int = 0


def html(text: str, elements: Elements | None = None) -> Iterator[Edit]:
    """`elements` carries the open ones from one block of HTML to the next, in Markdown."""
    tokens = Tokenizer(text, [] if elements is None else elements).tokens()
    custom = {token.name for token in tokens if "-" in token.name}
    return _edits(tokens, INLINE | CONTROLS | custom)


def masked(tokens: Iterable[Token], spans: Spans) -> str:
    """An element that is not translated becomes one span, with all that it holds."""
    texts = []
    for is_prose, group in groupby(tokens, lambda token: token.is_prose):
        if is_prose:
            texts += [spans.hide(*token[:4]) if token.kind else token.source for token in group]
        else:
            texts.append(spans.hide("".join(token.source for token in group)))
    return "".join(texts)


def in_prose(elements: Elements) -> bool:
    return not elements or elements[-1][1]


def _edits(tokens: Sequence[Token], inline: set[str]) -> Iterator[Edit]:
    for is_inline, group in groupby(tokens, lambda token: not token.name or token.name in inline):
        run = list(group)
        if not is_inline or not any(map(_has_words, run)):
            for token in run:
                yield from edits_for(token.start, token.start + len(token.source), [*token.parts])
        elif (names := (inline - INLINE) or (inline & {"a"})) and _lies_in(run, names | {"a"}):
            yield from _edits(run, inline - names)
        else:  # the white space around a segment is the page's layout, and stays as it is
            spans = Spans()
            text = masked(run, spans)
            start = run[0].start + len(text) - len(text.lstrip(SPACE))
            end = run[-1].start + len(run[-1].source) - len(text) + len(text.rstrip(SPACE))
            yield Edit(start, end, [_segment(text.strip(SPACE), spans, _escape)])


def _has_words(token: Token) -> bool:
    is_text = token.is_prose and not token.kind and not token.source.isspace()
    return is_text and any(map(str.isalpha, _read(token.source, Spans())))


def _lies_in(tokens: Sequence[Token], names: set[str]) -> bool:
    """Links or buttons with no words between them, as in a menu, do not make a sentence."""
    depth = 0
    for token in tokens:
        if token.name in names:
            depth = max(depth + {OPEN: 1, CLOSE: -1}.get(token.kind, 0), 0)
        elif not depth and _has_words(token):
            return False
    return True


def _segment(source: str, spans: Spans, write: Rewrite) -> Prose:
    return message(source, spans, lambda text: _read(text, spans), write)


def _read(text: str, spans: Spans) -> str:
    text = spans.hide_matches(SERVER_CODE, text, MARK)  # statements must keep their order
    text = re.sub(
        TEMPLATE_TAG, lambda it: spans.hide(spans.reveal(it[0]), word_or_mark(it[0])), text
    )
    text = re.sub(r"&(?=\w+=)", "&amp;", text)  # as in a URL's ?a=1&copy=2
    return unescape(re.sub(f"[{SPACE}]+", " ", text))


def _escape(text: str) -> str:
    """XHTML does not define &nbsp;, but every page can hold its number."""
    return escape(text, quote=False).replace("\xa0", "&#160;")


def _without_code(text: str) -> str:
    """A server runs its code before the page is parsed, so signs in that code are not HTML."""
    return re.sub(SERVER_CODE, lambda code: re.sub(".", "_", code[0]), text)


def _tag_parts(tag: str) -> list[Part]:
    """A tag, with its alt and title texts to translate."""
    parts: list[Part] = []
    done = 0
    for match in ATTRIBUTE.finditer(_without_code(tag)):
        quote = match[2][0] if match[2][0] in "\"'" else '"'
        value = tag[match.start(2) : match.end()].strip(quote)
        if match[1].lower() in ("alt", "title") and _has_words(Token(value)):
            parts += [tag[done : match.start(2)], quote, _segment(value, Spans(), escape), quote]
            done = match.end()
    return [*parts, tag[done:]]


class Tokenizer(HTMLParser):
    """Notes where each token starts, and whether it lies in prose."""

    def __init__(self, text: str, elements: Elements) -> None:
        super().__init__()
        self.text, self.elements = text, elements
        self.line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self.found = [Token("", MARK)]

    def tokens(self) -> list[Token]:
        try:
            # The parser takes quadratic time over tags that never end.
            tags, bracket, rest = _without_code(self.text).rpartition(">")
            self.feed(tags + bracket + rest.replace("<", " "))
            self.close()
        except AssertionError as error:  # which is how this parser refuses a declaration
            raise InputError(f"line {self.getpos()[0]} is not valid HTML; mend it") from error
        tokens = []
        for token, following in pairwise([*self.found, Token("", start=len(self.text))]):
            if source := self.text[token.start : following.start]:
                parts = _tag_parts(source) if token.is_prose and token.name else ()
                tokens.append(token._replace(source=source, parts=parts))
        return tokens

    def add(self, kind: str, name: str, is_prose: bool) -> None:
        line, column = self.getpos()
        self.found.append(Token("", kind, name, (), is_prose, self.line_starts[line - 1] + column))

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
            self.add(MARK, tag, is_prose)
        else:
            self.add(OPEN, tag, is_prose)
            self.elements.append((tag, is_prose))

    def handle_startendtag(self, tag: str, attrs: list) -> None:
        self.handle_starttag(tag, attrs, is_empty=True)

    def handle_endtag(self, tag: str) -> None:
        for depth in reversed(range(len(self.elements))[-DEEPEST:]):
            if self.elements[depth][0] == tag:
                self.add(CLOSE, tag, self.elements[depth][1])
                del self.elements[depth:]
                return
        self.add(MARK, tag, in_prose(self.elements))

    def handle_data(self, data: str) -> None:
        if self.found[-1].kind:  # a lone < does not end a text
            self.add("", "", in_prose(self.elements))

    def handle_comment(self, data: str) -> None:
        self.add(MARK, "", in_prose(self.elements))

    handle_decl = handle_pi = unknown_decl = handle_comment  # type: ignore[assignment]

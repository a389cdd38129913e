"""SRT and WebVTT. Each speaker's turn in a cue is a segment, however many lines it takes."""

import re
from collections.abc import Iterator
from html import escape, unescape

from flax_transformer.errors import InputError
from flax_transformer.text.documents.parts import (
    Escape,
    Markup,
    Part,
    Piece,
    Prose,
    concatenate,
    has_letters,
    paired,
)
from flax_transformer.text.spans import Span

TIMING = r"[ \t]*\d+:[\d:.,]+[ \t]*-->.*"
# A WebVTT cue ends at a blank line, since comments and styles may follow. Some SRT cues hold
# blank lines, and others have none after them, so there only the next cue ends one.
VTT_CUE = re.compile(rf"^({TIMING})((?:\n(?!{TIMING}).*\S.*)*)", re.M)
SRT_CUE = re.compile(rf"^({TIMING})((?:\n(?!(?:[ \t]*\d+[ \t]*\n)?{TIMING}).*)*)", re.M)
TAG = r"</?[A-Za-z][^<>\n]*>|<\d[\d:.]*>|\{\\[^{}\n]*\}"
# A turn begins a cue, follows a blank line, or begins a line with a dash or a voice's tag.
TURN = re.compile(
    rf"(\A\s+|\n\s*\n\s*|\n *(?=(?:{TAG})*(?:[-–—♪]|<v[ .]|>>|&gt;&gt;))|(?<!\s)\s+\Z)"
)
OPENING = re.compile(rf"(?:\{{\\[^{{}}\n]*\}})*(?:(?:{TAG})*(?:[-–—]|>>|&gt;&gt;) *)?")
LINE_LENGTH = 42  # the usual limit for a subtitle


def srt(text: str) -> list[Part]:
    if text.strip() and not SRT_CUE.search(text):
        raise InputError("it has no timing such as 00:00:01,000 --> 00:00:02,000; check --format")
    return list(_cues(SRT_CUE, text, str, _escape_srt))


def vtt(text: str) -> list[Part]:
    if not text.lstrip().startswith("WEBVTT"):
        raise InputError("it does not begin with WEBVTT; check --format")
    return list(_cues(VTT_CUE, text, unescape, _escape_vtt))


def _cues(cue: re.Pattern, text: str, read: Escape, write: Escape) -> Iterator[Part]:
    for index, part in enumerate(cue.split(text)):
        if index % 3 != 2:  # between two cues, or a timing
            yield part
            continue
        for turn in TURN.split(part):
            start = OPENING.match(turn).end()  # type: ignore[union-attr]
            pieces = paired(_pieces(turn[start:], read))
            if has_letters(pieces):
                yield turn[:start]
                yield Prose(pieces, write, _in_two_lines if "\n" in turn else concatenate)
            else:
                yield turn


def _pieces(turn: str, read: Escape) -> Iterator[Piece]:
    for index, part in enumerate(re.split(f"({TAG})", turn)):
        if index % 2 == 0:
            yield read(" ".join(map(str.strip, f".{part}.".split("\n")))[1:-1])
        elif tag := re.match(r"<(/?)([A-Za-z]+)", part):
            yield Markup(part, "close" if tag[1] else "open", name=tag[2].lower())
        else:
            yield Span(part, "mark")


def _in_two_lines(pieces: list[Piece]) -> str:
    """Break a long translation at the space nearest its middle."""
    text = concatenate(pieces)
    shown = "".join(it if isinstance(it, str) else "\0" * len(it.text) for it in pieces)
    # A line that began with a dash would read as another speaker's.
    spaces = [match.start() for match in re.finditer(r"(?<=\S) (?=[^\s\-–—])", shown)]
    if len(shown.replace("\0", "")) <= LINE_LENGTH or not spaces:
        return text
    cut = min(spaces, key=lambda index: abs(index - len(text) / 2))
    return f"{text[:cut]}\n{text[cut + 1 :]}"


def _escape_vtt(text: str) -> str:
    return escape(text, quote=False).replace("{\\", "&#123;\\")


def _escape_srt(text: str) -> str:
    """SRT has no escapes, so signs that would be read as markup become their full-width forms."""
    text = re.sub(r"<(?=[/A-Za-z])", "＜", text.replace("-->", "--＞"))
    return re.sub(r"\\(?=[Nnh])|(?<=\{)\\", "＼", text)

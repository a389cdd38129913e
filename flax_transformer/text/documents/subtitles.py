"""SRT and WebVTT. Each speaker's turn in a cue is a segment, however many lines it takes."""

import re
from collections.abc import Iterator
from html import escape, unescape

import regex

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
TIME = r"\d++:\d\d[:.,]\d[\d:.,]*+"
BAD_TIMING = re.compile(rf"^(?!{TIMING})(?:[^\w\n]*+{TIME}[^\w\n]++|.*--> *){TIME}", re.M)
# A WebVTT cue ends at a blank line, since comments and styles may follow. Some SRT cues hold
# blank lines, and others have none after them, so there only the next cue ends one.
VTT_CUE = re.compile(rf"^({TIMING})((?:\n[^\S\n]+$)*(?:\n(?!{TIMING}).*\S.*)*)", re.M)
SRT_CUE = re.compile(rf"^({TIMING})((?:\n(?!(?:[ \t\ufeff]*\d+[ \t]*\n)?{TIMING}).*)*)", re.M)
TAG = r"</?[A-Za-z][^<>\n]*>|<\d[\d:.]*>|\{\\[^{}\n]*\}"
MARK = r"\\[Nnh]|[♪♫]+"  # a forced break or space, or the notes around a song
NAME = r"\p{Lu}[\p{Lu}\d .'-]{1,30}:(?=\s)"  # a speaker's, in capitals
DASH = r"[-–—]|>>|&gt;&gt;"
# A turn begins a cue, follows a blank line, or begins a line with a dash, a name or a voice's tag.
TURN = regex.compile(
    rf"(\A\s+|\n\s*\n\s*|\n *(?=(?:{TAG})*(?:{DASH}|{NAME}|[♪♫]|<v[ .]))|(?<!\s)\s+\Z)"
)
OPENING = regex.compile(
    rf"(?:\{{\\[^{{}}\n]*\}})*(?:(?:{TAG})*(?:{DASH}) *)?(?:(?:{TAG})*{NAME}\s*)?"
)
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
    if bad := BAD_TIMING.search(text):
        line = text.count("\n", 0, bad.start()) + 1
        raise InputError(f"the timing on line {line} is not of the form START --> END; mend it")
    done = 0
    for match in cue.finditer(text):
        yield text[done : match.start(2)]
        done = match.start(2)
        for turn in TURN.split(match[2]):
            start = OPENING.match(turn).end()  # type: ignore[union-attr]
            pieces = paired(_pieces(turn[start:], read))
            if has_letters(pieces):
                yield turn[:start]
                yield Prose(pieces, write, _in_two_lines if "\n" in turn else concatenate)
            else:
                yield turn
            done += len(turn)
            yield done
    yield text[done:]


def _pieces(turn: str, read: Escape) -> Iterator[Piece]:
    for index, part in enumerate(re.split(f"({TAG}|{MARK})", turn)):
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

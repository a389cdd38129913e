"""SRT and WebVTT. Each speaker's turn in a cue is a segment, however many lines it takes."""

import re
from collections.abc import Iterator
from html import escape, unescape

import regex

from flax_transformer.errors import InputError
from flax_transformer.text.documents.prose import Edit, Prose, Rewrite, edits_for
from flax_transformer.text.spans import CLOSE, MARK, OPEN, SLOT, Spans

TIMING = r"[ \t]*\d+:[\d:.,]+[ \t]*-->.*"
TIME = r"\d++:\d\d[:.,]\d[\d:.,]*+"
BAD_TIMING = re.compile(rf"^(?!{TIMING})(?:[^\w\n]*+{TIME}[^\w\n]++|.*--> *){TIME}", re.M)
# A WebVTT cue ends at a blank line, since comments and styles may follow. Some SRT cues hold
# blank lines, and others have none after them, so there only the next cue ends one.
VTT_CUE = re.compile(rf"^({TIMING})((?:\n[^\S\n]+$)*(?:\n(?!{TIMING}).*\S.*)*)", re.M)
SRT_CUE = re.compile(rf"^({TIMING})((?:\n(?!(?:[ \t\ufeff]*\d+[ \t]*\n)?{TIMING}).*)*)", re.M)
TAG = r"</?[A-Za-z][^<>\n]*>|<\d[\d:.]*>|\{\\[^{}\n]*\}"
SIGN = r"\\[Nnh]|[♪♫]+"  # a forced break or space, or the notes around a song
NAME = r"\p{Lu}[\p{Lu}\d .'-]{1,30}:(?=\s)"  # a speaker's, in capitals
DASH = r"[-–—]|>>|&gt;&gt;"
# A turn begins a cue, follows a blank line, or begins a line with a dash, a name or a voice's tag.
TURN = regex.compile(
    rf"(\A\s+|\n\s*\n\s*|\n *(?=(?:{TAG})*(?:{DASH}|{NAME}|[♪♫]|<v[ .]))|(?<!\s)\s+\Z)"
)
OPENING = regex.compile(
    rf"(?:\{{\\[^{{}}\n]*\}})*(?:(?:{TAG})*(?:{DASH}) *)?(?:(?:{TAG})*{NAME}\s*)?"
)
# Many files put each line of an italic sentence in tags of its own.
REOPENED = re.compile(r"</([biu])> *\n *<\1>", re.I)
LINE_LENGTH = 42  # the usual limit for a subtitle


def srt(text: str) -> Iterator[Edit]:
    if text.strip() and not SRT_CUE.search(text):
        raise InputError("it has no timing such as 00:00:01,000 --> 00:00:02,000; check --format")
    return _turns(SRT_CUE, text, str, _escape_srt)


def vtt(text: str) -> Iterator[Edit]:
    if not text.lstrip().startswith("WEBVTT"):
        raise InputError("it does not begin with WEBVTT; check --format")
    return _turns(VTT_CUE, text, unescape, _escape_vtt)


def _turns(cues: re.Pattern, text: str, read: Rewrite, write: Rewrite) -> Iterator[Edit]:
    if bad := BAD_TIMING.search(text):
        line = text.count("\n", 0, bad.start()) + 1
        raise InputError(f"the timing on line {line} is not of the form START --> END; mend it")
    for cue in cues.finditer(text):
        end = cue.start(2)
        for turn in TURN.split(cue[2]):
            start, end = end + OPENING.match(turn).end(), end + len(turn)
            yield from edits_for(start, end, [_segment(text[start:end], read, write)])


def _segment(turn: str, read: Rewrite, write: Rewrite) -> Prose:
    spans = Spans()

    def hidden(markup: re.Match) -> str:
        if tag := re.match(r"<(/?)([A-Za-z]+)", markup[0]):
            return spans.hide(markup[0], CLOSE if tag[1] else OPEN, tag[2].lower())
        return spans.hide(markup[0], MARK)

    turn = REOPENED.sub("\n", turn)
    line = " ".join(map(str.strip, re.sub(f"{TAG}|{SIGN}", hidden, turn).split("\n")))
    join = _in_two_lines if "\n" in turn else Spans.reveal
    return Prose(spans.paired(read(line)), spans, write, join)


def _in_two_lines(spans: Spans, text: str) -> str:
    """Break a long translation at the space nearest its middle."""
    # A line that began with a dash would read as another speaker's.
    spaces = [match.start() for match in re.finditer(r"(?<=\S) (?=[^\s\-–—])", text)]
    if spaces and len(SLOT.sub("", text)) > LINE_LENGTH:
        cut = min(spaces, key=lambda index: abs(index - len(text) / 2))
        text = f"{text[:cut]}\n{text[cut + 1 :]}"
    return spans.reveal(text)


def _escape_vtt(text: str) -> str:
    return escape(text, quote=False).replace("{\\", "&#123;\\")


def _escape_srt(text: str) -> str:
    """SRT has no escapes, so signs that would be read as markup become their full-width forms."""
    text = re.sub(r"<(?=[/A-Za-z])", "＜", text.replace("-->", "--＞"))
    return re.sub(r"\\(?=[Nnh])|(?<=\{)\\", "＼", text)

"""Whole documents. An adapter for each format finds the prose, and leaves the rest as it is."""

import codecs
import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from importlib import import_module
from pathlib import PurePath

from flax_transformer.errors import InputError
from flax_transformer.text.documents.parts import Piece, Prose, all_prose, concatenate, render

# A format's adapter is the function of that name in this module.
ADAPTERS = {"md": "markdown", "html": "html", "srt": "subtitles", "vtt": "subtitles", "po": "po"}
FORMATS = ("text", *ADAPTERS)
SUFFIXES = {f".{name}": name for name in ADAPTERS} | {
    ".markdown": "md",
    ".htm": "html",
    ".xhtml": "html",
    ".pot": "po",
    ".txt": "text",
}
LINE_END = re.compile(r"\r\n?|\n")
# Where a file may name its own encoding.
CHARSETS = {
    "html": r"""(?i)(<meta\s[^<>]*?charset\s*=\s*["']?|<\?xml [^<>]*encoding=["'])([\w.:-]+)""",
    "po": r'(?im)^("Content-Type:.*charset=)([\w.:-]+)',
}


class Document:
    """A text in one of the `FORMATS`. Translate its `segments`, and give them to `write`.

    `lines` has the number of the line at which each segment begins.
    """

    def __init__(self, text: str, format: str) -> None:
        if format not in FORMATS:
            raise InputError(f"format must be one of {', '.join(FORMATS)}, not {format!r}")
        self.source, self._format = text, format
        self._bom = "\ufeff" if text.startswith("\ufeff") else ""
        self._line_ends = LINE_END.findall(text) or ["\n"]
        text = LINE_END.sub("\n", text.removeprefix(self._bom))
        if format == "text":  # each line is a segment, and needs no escaping
            self.segments: list[list[Piece]] = [[line] for line in text.split("\n")]
            self.lines = list(range(1, len(self.segments) + 1))
            return
        adapter = getattr(import_module(f"{__name__}.{ADAPTERS[format]}"), format)
        self._breaks = [match.start() for match in re.finditer("\n", text)]
        lines: dict[Prose, int] = {}
        line = 1
        try:
            self._parts = adapter(text)
            for part in self._parts:
                if isinstance(part, int):
                    line = bisect_left(self._breaks, part) + 1
                lines |= dict.fromkeys(all_prose([part]), line)
        except RecursionError as error:
            raise InputError("its markup is nested too deeply; simplify it") from error
        self._prose, self.lines = list(lines), list(lines.values())
        self.segments = [prose.pieces for prose in self._prose]

    def write(self, translations: Iterable[Sequence[Piece]]) -> str:
        parts: list[str | int]
        if self._format == "text":
            parts = ["\n".join(map(concatenate, translations))]
        else:
            found = dict(zip(self._prose, translations, strict=True))
            parts = [it if isinstance(it, int) else render([it], found) for it in self._parts]
        # Each line ends as the source's did, since a file may mix the kinds.
        written, line = [self._bom], 0
        for part in parts:
            if isinstance(part, int):
                line = bisect_left(self._breaks, part)
                continue
            *whole, rest = part.split("\n")
            for text in whole:
                written += [text, self._line_ends[min(line, len(self._line_ends) - 1)]]
                line += 1
            written.append(rest)
        return "".join(written)


def format_of(name: str | PurePath) -> str:
    """The format that a file's suffix names. Any other file is plain text."""
    return SUFFIXES.get(PurePath(name).suffix.lower(), "text")


def decode(content: bytes, format: str) -> str:
    """A file's text, which is to be saved as UTF-8. If it names its encoding, it now names that."""
    charset = CHARSETS.get(format)
    declared = re.search(charset, content.decode("latin-1")) if charset else None
    encodings = ["utf-8", declared[2]] if declared else ["utf-8"]
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    for encoding in encodings:
        try:
            # Files that say Latin-1 often hold Windows' quotation marks, which browsers accept.
            is_latin = codecs.lookup(encoding).name == "iso8859-1"
            text = content.decode("cp1252" if is_latin else encoding)
        except (UnicodeError, LookupError):
            continue
        if "\0" not in text:
            return re.sub(charset, _declare_utf8, text) if charset else text
    raise InputError("it is not UTF-8 text; save it as UTF-8")


def _declare_utf8(declaration: re.Match) -> str:
    return declaration[0] if declaration[2].lower() == "utf-8" else declaration[1] + "UTF-8"

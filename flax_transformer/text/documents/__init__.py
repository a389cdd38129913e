"""Whole documents. An adapter for each format finds the prose, and leaves the rest as it is."""

import codecs
import re
from bisect import bisect_left
from collections.abc import Iterable
from importlib import import_module
from itertools import count
from pathlib import PurePath

from flax_transformer.errors import InputError
from flax_transformer.text.documents.prose import Edit, all_prose, render
from flax_transformer.text.spans import SLOT, Masked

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
        self._text = text = LINE_END.sub("\n", text.removeprefix(self._bom))
        if format == "text":  # each line is a segment, and needs no escaping
            self.segments = text.split("\n")
            self.lines = list(range(1, len(self.segments) + 1))
            return
        if slot := SLOT.search(text):
            raise InputError(f"it holds U+{ord(slot[0]):X}, which is no character; remove that")
        adapter = getattr(import_module(f"{__name__}.{ADAPTERS[format]}"), format)
        try:
            self._edits = list(adapter(text))
            starts = {it: edit.start for edit in self._edits for it in all_prose(edit.parts)}
        except RecursionError as error:
            raise InputError("its markup is nested too deeply; simplify it") from error
        self._prose, self._breaks = list(starts), [it.start() for it in re.finditer("\n", text)]
        self.segments = [Masked(prose.text, prose.spans) for prose in starts]
        self.lines = [bisect_left(self._breaks, start) + 1 for start in starts.values()]

    def write(self, translations: Iterable[str]) -> str:
        if self._format == "text":
            return self._bom + self._with_line_ends("\n".join(translations), 0)
        found = dict(zip(self._prose, translations, strict=True))
        written, done = [self._bom], 0
        for start, end, parts in [*self._edits, Edit(len(self._text), 0, [])]:
            text = self._text[done:start] + "".join(render(part, found) for part in parts)
            written.append(self._with_line_ends(text, bisect_left(self._breaks, done)))
            done = end
        return "".join(written)

    def _with_line_ends(self, text: str, first_line: int) -> str:
        """Each line ends as the source's did, since a file may mix the kinds."""
        lines, last = count(first_line), len(self._line_ends) - 1
        return re.sub("\n", lambda _: self._line_ends[min(next(lines), last)], text)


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

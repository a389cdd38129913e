"""Whole documents. An adapter for each format finds the prose, and leaves the rest as it is."""

import codecs
import re
from collections.abc import Iterable, Sequence
from importlib import import_module
from pathlib import PurePath

from flax_transformer.errors import InputError
from flax_transformer.text.documents.parts import Piece, all_prose, concatenate, render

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
# Where a file may name its own encoding.
CHARSETS = {
    "html": r"""(?i)(<meta\s[^<>]*?charset\s*=\s*["']?|<\?xml [^<>]*encoding=["'])([\w.:-]+)""",
    "po": r'(?im)^("Content-Type:.*charset=)([\w.:-]+)',
}


class Document:
    """A text in one of the `FORMATS`. Translate its `segments`, and give them to `write`."""

    def __init__(self, text: str, format: str) -> None:
        if format not in FORMATS:
            raise InputError(f"format must be one of {', '.join(FORMATS)}, not {format!r}")
        self._format = format
        self._bom = "\ufeff" if text.startswith("\ufeff") else ""
        self._newline = "\r\n" if "\r\n" in text else "\n"
        text = text.removeprefix(self._bom).replace("\r\n", "\n")
        if format == "text":  # each line is a segment, and needs no escaping
            self.segments: list[list[Piece]] = [[line] for line in text.split("\n")]
            return
        adapter = getattr(import_module(f"{__name__}.{ADAPTERS[format]}"), format)
        try:
            self._parts = adapter(text.replace("\r", "\n"))
            self._prose = list(all_prose(self._parts))
        except RecursionError as error:
            raise InputError("its markup is nested too deeply; simplify it") from error
        self.segments = [prose.pieces for prose in self._prose]

    def write(self, translations: Iterable[Sequence[Piece]]) -> str:
        if self._format == "text":
            text = "\n".join(map(concatenate, translations))
        else:
            text = render(self._parts, dict(zip(self._prose, translations, strict=True)))
        return self._bom + text.replace("\n", self._newline)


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

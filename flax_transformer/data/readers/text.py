"""A text file's characters and lines. Only a line feed ends a line, never U+2028 or a stray CR."""

import codecs
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from flax_transformer.data.summary import Reading
from flax_transformer.errors import InputError

MAX_CHARACTERS = 1_000_000  # in one line or record; far above any real one
HEAD_BYTES = 2**20
CHUNK = 2**16  # characters
_XML_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding=["'](?!(?i:utf))([\w.-]+)""")


class File(NamedTuple):
    path: Path
    name: str  # for messages, and for telling its format
    part: str | None = None  # what followed its #

    def head(self) -> bytes:
        with self.path.open("rb") as file:
            return file.read(HEAD_BYTES)


def _declared_encoding(head: bytes) -> str | None:
    """What an XML file declares, unless an editor has since saved it as UTF-8."""
    declared = _XML_ENCODING.match(head)
    text, size = codecs.utf_8_decode(head, "ignore")
    is_utf8 = not text.isascii() and len(text.encode()) == size
    return declared[1].decode() if declared and not is_utf8 else None


class TextFile:
    """A byte-order mark gives the encoding; or else --encoding, or an XML declaration.

    A stray byte in UTF-8 is read as a lone surrogate, and a pair that holds one is not stored.
    """

    def __init__(self, file: File, reading: Reading) -> None:
        self._path, self.name, head = file.path, file.name, file.head()
        self.suffix = PurePosixPath(re.sub(r"(\.(gz|bz2|xz))+$", "", file.name.lower())).suffix
        self._codec: str = json.detect_encoding(head)  # by byte-order mark, or by where NULs stand
        if self._codec not in ("utf-8-sig", "utf-16", "utf-32"):
            self._codec = reading.config.encoding or _declared_encoding(head) or self._codec
        self.encoding = self._codec.upper().replace("-SIG", " with BOM")
        self.head = head.decode(self._codec, errors="replace").lstrip("\ufeff")
        feeds = self.head.count("\n")
        returns = self.head.count("\r") - self.head.count("\r\n")
        self._newline = "\r" if returns and (not feeds or returns >= 10 * feeds) else "\n"
        self._check()

    def lines(self, errors: str = "surrogateescape") -> Iterator[str]:
        with self._path.open(encoding=self._codec, errors=errors, newline=self._newline) as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_CHARACTERS + 2), ""), 1):
                if len(line := line.rstrip("\r\n")) > MAX_CHARACTERS:
                    raise self.too_long(f"line {number}")
                yield line.lstrip("\ufeff")  # files joined end to end keep their byte-order marks

    def chunks(self, errors: str = "surrogateescape") -> Iterator[str]:
        """The text in pieces, for formats in which a whole file may be one line."""
        with self._path.open(encoding=self._codec, errors=errors, newline="") as file:
            yield from iter(lambda: file.read(CHUNK), "")

    def too_long(self, place: str) -> InputError:
        return InputError(
            f"{self.name}: {place} is over the limit of {MAX_CHARACTERS:,} characters; "
            "a corpus holds one sentence or paragraph in each"
        )

    def _check(self) -> None:
        if self.head.count("\0") > max(8, len(self.head) // 20):
            raise InputError(
                f"{self.name} is not text, or is UTF-16 with no byte-order mark; "
                "if so, give --encoding utf-16-le or utf-16-be"
            )
        try:
            if not sum(not chunk.isspace() for chunk in self.chunks("strict")):
                raise InputError(f"{self.name} is empty; a corpus needs at least one pair")
        except UnicodeError as error:
            if codecs.lookup(self._codec).name.startswith("utf-8") and self._has_few_bad_bytes():
                return
            damaged = (n for n, line in enumerate(self.lines("replace"), 1) if "\ufffd" in line)
            raise InputError(
                f"{self.name}: line {next(damaged, 1)} is not {self.encoding} text; name its "
                "encoding with --encoding (such as gb18030, big5 or cp1252), or save it as UTF-8"
            ) from error

    def _has_few_bad_bytes(self) -> bool:
        """In another encoding, bad bytes outnumber the characters beyond ASCII that do decode."""
        bad = beyond_ascii = lines = 0
        for chunk in self.chunks():
            valid = chunk.encode(errors="ignore").decode()
            bad += len(chunk) - len(valid)
            beyond_ascii += len(valid) - len(valid.encode("ascii", "ignore"))
            lines += chunk.count(self._newline)
        return bad <= beyond_ascii or (bad == 1 and lines >= 10)

"""TMX, the format in which translation memories are exchanged."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from xml.etree.ElementTree import Element, iterparse

from flax_transformer.data.readers.labels import find_column
from flax_transformer.data.readers.tables import NOT_TEXT
from flax_transformer.data.readers.text import CHUNK, MAX_CHARACTERS, TextFile
from flax_transformer.data.summary import Reading
from flax_transformer.errors import InputError

_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_GAP, _BAD_BYTE = "\0", "\ufdd0"  # no real text holds these
# These elements stand for the original document's markup. Those that come in pairs leave nothing.
# One that stands alone, such as a line break, may be all that separates two words.
_INLINE_CODES = {"bpt": "", "ept": "", "it": "", "ph": _GAP, "ut": _GAP, "x": _GAP}
_MARKUP = re.compile(r"[<>\\]|&#?\w+;")  # unlike a program's placeholder, such as {name} or %s
_SCRIPTED = re.compile(r"zh-|\w+-[a-z]{4}\b")  # such as zh-TW or sr-Latn
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3000-\u9fff\uff00-\uffef"  # Thai to Burmese, Khmer, CJK
_GAP_BETWEEN_WORDS = re.compile(
    f"\0(?<=[^\\s\0(\\[{{„«‘'’/{_UNSPACED}-]\0)\0*(?=[\\w(„«¿¡{{%])(?![{_UNSPACED}])"
)


class _Stream:
    """The file as the XML parser reads it. It stops a segment that would fill the memory."""

    def __init__(self, file: TextFile) -> None:
        self.file, self.chunks = file, file.chunks()
        self.unit = 1
        self.pending = 0  # characters since the end of the last segment
        self.has_begun = False

    def read(self, _size: int = -1, /) -> str:
        if self.pending > MAX_CHARACTERS + 2 * CHUNK:
            raise self.too_long()
        chunk = next(self.chunks, "")
        if not self.has_begun:  # the parser allows no space before the XML declaration
            chunk, self.has_begun = chunk.lstrip(), True
        self.pending += len(chunk)
        return re.sub("[\udc80-\udcff]", _BAD_BYTE, chunk)

    def too_long(self) -> InputError:
        return self.file.too_long(f"a segment of unit {self.unit}")


def tmx_units(file: TextFile, reading: Reading) -> Iterator[dict[str, str]]:
    """Each unit's text by language, the source's first."""
    reading.format, reading.unit = "TMX", "unit"
    if "<!ENTITY" in file.head.partition("<tmx")[0]:
        raise InputError(f"{file.name} declares XML entities; export it without them")
    stream, source, parents = _Stream(file), "", []
    segments: dict[str, str] = {}
    gathered: dict[str, set[str]] = {}  # the tags that went into each column
    for event, element in iterparse(stream, ("start", "end")):
        if event == "start":
            parents.append(element)
            continue
        name = parents.pop().tag.rpartition("}")[2].lower()
        if name in _INLINE_CODES:
            is_placeholder = name == "ph" and element.text and not _MARKUP.search(element.text)
            element[:], element.text = [], element.text if is_placeholder else _INLINE_CODES[name]
        elif name == "seg":
            if len(text := _text_of(element)) > MAX_CHARACTERS:
                raise stream.too_long()
            segments.setdefault(_tag(parents[-1].get(_LANG) or parents[-1].get("lang", "")), text)
            stream.pending = 0
        elif name == "header" or (name == "tu" and source in ("", "*all*")):
            source = _tag(element.get("srclang", ""))
        if name == "tu":
            unit: dict[str, str] = {}
            for tag, column in _columns(tuple(segments), source, tuple(reading.wanted)):
                unit.setdefault(column, segments[tag])
                gathered.setdefault(column, set()).add(tag)
            yield unit
            segments.clear()
            parents[-1].remove(element)
            stream.unit += 1
    for column, tags in gathered.items():
        if len(tags) > 1:
            reading.notes.append(f"{column} is made of {', '.join(sorted(tags))}")


def _text_of(segment: Element) -> str:
    text = _GAP_BETWEEN_WORDS.sub(" ", "".join(segment.itertext())).replace(_GAP, "")
    return text.replace(_BAD_BYTE, NOT_TEXT)


def _tag(written: str) -> str:
    return written.lower().replace("_", "-")


@cache
def _columns(tags: tuple[str, ...], source: str, wanted: tuple[str, ...]) -> list[tuple[str, str]]:
    """Each tag of a unit with the name of its column, the source's first.

    Tools spell one language as EN, en-US or en-GB, so these share a column. They stay apart in a
    unit that holds two of them, where --columns names one, and where they may differ in script.
    """
    language = {tag: tag.partition("-")[0] for tag in (*tags, source)}
    variants = Counter(language[tag] for tag in tags)
    asked = {_tag(name).partition("-")[0] for name in wanted}
    columns = []
    for tag in sorted(tags, key=lambda tag: (tag != source, language[tag] != language[source])):
        names = [name.lower() for name in wanted if find_column(name, [tag])]
        stays_apart = variants[language[tag]] > 1 or language[tag] in asked or _SCRIPTED.match(tag)
        columns.append((tag, max(names, key=len, default=tag if stays_apart else language[tag])))
    return columns

"""What the name of a column or a file says: a language, a side of the pair, or something else."""

import re
import tomllib
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

_NAMES = tomllib.loads(Path(__file__).with_name("names.toml").read_text(encoding="utf-8"))
_ROLE_OF = {word: role for role, words in _NAMES["roles"].items() for word in words.split()}
_LANGUAGES = [names.split() for names in _NAMES["languages"].split(";")]
LANGUAGE_OF = {name: names[0] for names in _LANGUAGES for name in names}
_USUAL_TAG = re.compile(r"([a-z]{2,3})((?:[-_](?:[a-z]{2}|han[st]|latn|cyrl|arab|deva|\d{3}))+)")
_ANY_TAG = re.compile(r"[a-z]{2,3}([-_][a-z0-9]{1,8})*")

UNMISTAKABLE = _NAMES["unmistakable"].split()


class Label(NamedTuple):
    """Two names that mean the same, as `English` and `英语` do, have equal labels.

    Half of all three-letter words are the code of some language, so such a label is not `certain`.
    """

    language: str | None = None
    role: str | None = None  # source, target, or about: an index, a credit, a note
    variety: str = ""  # what tells zh-CN from zh-TW, or sentence1 from sentence2
    certain: bool = False

    @property
    def is_side(self) -> bool:
        return bool(self.language) or self.role in ("source", "target")


@lru_cache(maxsize=4096)
def label_of(written: str) -> Label:
    """An empty label, unless the name is made of nothing but words that such names are made of."""
    written = written.strip() if " " in written.strip() else written.strip().rsplit(".", 1)[-1]
    name = re.sub("(?<=[a-z])(?=[A-Z][a-z])", " ", written).lower()
    if not name or len(name) > 40 or re.search("[.!?。！？]$", name):
        return Label()
    tag = _USUAL_TAG.fullmatch(name)
    if tag and tag[1] in LANGUAGE_OF and not name.endswith("_id"):
        return Label(LANGUAGE_OF[tag[1]], None, tag[2][1:].replace("_", "-"), certain=True)

    name, _, remark = name.replace("（", "(").partition("(")
    words = re.findall(r"\d+|[^\s\d_\-/:#.]+", name)
    roles = ["variety" if word.isdigit() else _ROLE_OF.get(word) for word in words]
    if "id" in words and len(words) > 1:
        roles[words.index("id")] = "about"
    if set(roles) <= {"variety"}:
        return Label()
    rest = [word for word, role in zip(words, roles, strict=True) if not role]
    varieties = [word for word, role in zip(words, roles, strict=True) if role == "variety"]
    variety = " ".join([remark.strip(" )）"), *varieties]).strip()
    side = next((role for role in roles if role in ("source", "target")), None)
    language = LANGUAGE_OF.get("-".join(rest))
    if language or not rest:
        about = Label(role="about", certain=True)
        return about if "about" in roles else Label(language, side, variety, certain=True)
    if "about" in roles or written.istitle() or not (language := _language_of("-".join(rest))):
        return Label()
    return Label(language, side, "-".join(rest[1:]) or variety)


def is_position(part: str) -> bool:
    return re.fullmatch("[0-9]{1,9}", part) is not None


def find_column(part: str, names: Sequence[str]) -> list[int]:
    """The columns that answer to a name: exactly, or else in another case or spelling."""
    label = label_of(part)
    tests: list[Callable[[str], object]] = [
        lambda name: name == part,
        lambda name: name.casefold() == part.casefold(),
        lambda name: name.casefold().endswith("." + part.casefold()),
        lambda name: label.language and label_of(name) == label,
    ]
    if label.language and not label.variety:
        tests.append(lambda name: label_of(name).language == label.language)
    matches = ([index for index, name in enumerate(names) if test(name)] for test in tests)
    return next(filter(None, matches), [])


def _language_of(tag: str) -> str | None:
    """The language of a BCP 47 tag, which may begin with any code of ISO 639."""
    if not _ANY_TAG.fullmatch(tag) or tag in _NAMES["not_languages"].split():
        return None
    try:
        from langcodes import Language, tag_is_valid
    except ImportError:  # a plain TSV needs no library: the form of a tag tells its header
        return tag.partition("-")[0]
    return Language.get(tag).language if tag_is_valid(tag) else None

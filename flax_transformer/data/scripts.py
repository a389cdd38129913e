"""Facts about writing systems."""

import unicodedata
from collections import Counter
from collections.abc import Iterable

import regex

# The scripts that put no spaces between words. SA is Thai and its neighbours.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Line_Break=SA}"
UNSPACED_LETTER = regex.compile(f"[{UNSPACED}]")


def script_of(texts: Iterable[str]) -> str | None:
    """The commonest script among the letters, such as LATIN or CJK."""
    letters = (letter for text in texts for letter in text[:60] if letter.isalpha())
    scripts = Counter(unicodedata.name(letter, "?").split()[0] for letter in letters)
    scripts["CJK"] += scripts.pop("HIRAGANA", 0) + scripts.pop("KATAKANA", 0)
    script, count = scripts.most_common(1)[0]
    return script if count else None

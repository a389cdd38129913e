"""From a tokenizer's raw bytes to labels that people can read."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

JOINER = "\u200d"


class Labels(NamedTuple):
    """A sentence's labels, and for each the index of its first token."""

    texts: list[str]
    starts: list[int]


def readable(tokens: Sequence[bytes]) -> Labels:
    """One label for each token, except that tokens which split a character share one."""
    starts = [i for i in range(len(tokens)) if i == 0 or not _continues(tokens, i)]
    ends = [*starts[1:], len(tokens)]
    return Labels(
        [_label(b"".join(tokens[a:b])) for a, b in zip(starts, ends, strict=True)], starts
    )


def each_readable(tokens: Sequence[bytes]) -> list[str]:
    """A label for every token. Those that split a character are numbered: 猫 1/2, 猫 2/2."""
    texts, starts = readable(tokens)
    counts = np.diff([*starts, len(tokens)]).tolist()
    return [
        f"{text} {part}/{count}" if count > 1 else text
        for text, count in zip(texts, counts, strict=True)
        for part in range(1, count + 1)
    ]


def alone(token: bytes) -> str:
    """The label of a token with no neighbours. Bytes that make no character are spelled out."""
    return _label(token.decode(errors="backslashreplace").encode())


def merge(
    weights: Float[np.ndarray, "... queries keys"], queries: Labels, keys: Labels
) -> Float[np.ndarray, "... rows columns"]:
    """Add merged keys' columns and average merged queries' rows, so that rows still sum to 1."""
    sums = np.add.reduceat(np.add.reduceat(weights, keys.starts, -1), queries.starts, -2)
    return sums / np.diff([*queries.starts, weights.shape[-2]])[:, None]


def _continues(tokens: Sequence[bytes], index: int) -> bool:
    """Whether a token begins inside a character: mid-sequence, or at its accent or joiner."""
    before, after = b"".join(tokens[max(index - 3, 0) : index]), b"".join(tokens[index : index + 4])
    if not tokens[index] or (before.isascii() and before.endswith(b">")):
        return False
    if after[0] & 0xC0 == 0x80:  # UTF-8's continuation bytes are 10xxxxxx
        return not before[-1:].isascii()
    first = after.decode(errors="replace")[0]
    is_mark = unicodedata.category(first).startswith("M")
    return is_mark or first == JOINER or before.endswith(JOINER.encode())


def _label(raw: bytes) -> str:
    text = raw.decode(errors="ignore")
    if not text.strip(" "):
        # A model may write the start of a character and never finish it.
        return "(space)" if len(text) == len(raw) else "(partial)"
    visible = (c if c.isprintable() or c == JOINER else _name(c) for c in text.strip(" "))
    return "".join(visible)


def _name(character: str) -> str:
    """What to show for a character that has no picture."""
    if unicodedata.category(character) == "Cn":  # newer than this Python's tables
        return character
    return {"\n": "↵", "\t": "⇥"}.get(character, "␣")

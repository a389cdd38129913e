"""Switching off some of SentencePiece's rules of normalization, such as ² → 2."""

from collections.abc import Iterable

import numpy as np

HAS_RULE = 1 << 8


def without_rules_for(characters: Iterable[str], rules: bytes) -> bytes:
    """`rules` is a "precompiled charsmap", which no library can edit.

    It holds the size of a trie of UTF-8 bytes, that trie as a double array of 32-bit units, and the
    replacements. A unit holds its byte, a flag for a rule that ends there, and the offset of its
    children. This follows each character to its unit, and clears the flag.
    """
    if not rules:
        return rules
    size = int.from_bytes(rules[:4], "little")
    units = np.frombuffer(rules, "<u4", size // 4, 4).copy()
    for character in characters:
        place = 0
        for byte in character.encode():
            unit = int(units[place])
            place ^= ((unit >> 10) << (8 if unit & 512 else 0)) ^ byte
            if int(units[place]) & 0x800000FF != byte:
                break
        else:
            units[place] = int(units[place]) & ~HAS_RULE
    return rules[:4] + units.tobytes() + rules[4 + size :]

"""The tokens that a model may write: those of its targets, which get the first ids.

The output layer then scores one slice of the table, and skips what only sources hold.
"""

import json
from collections.abc import Container, Sequence

import tokenizers

MULTIPLE = 64  # of the slice's size, which suits matrix products and `top_k`


def targets_first(
    backend: tokenizers.Tokenizer, pieces: Sequence[bytes], in_targets: Container[int]
) -> tuple[tokenizers.Tokenizer, int | None]:
    """A renumbered byte-level BPE, and how many ids are writable, unless all are.

    Single bytes stay, so any text can be spelt. So do numbers and signs, which get copied.
    """

    def is_left_out(id: int) -> bool:
        has_letters = any(map(str.isalpha, pieces[id].decode(errors="ignore")))
        return has_letters and len(pieces[id]) > 1 and id not in in_targets

    order = sorted(range(len(pieces)), key=is_left_out)
    size = sum(not is_left_out(id) for id in order)
    size += -size % MULTIPLE
    if size >= len(pieces):
        return backend, None
    recipe = json.loads(backend.to_str())
    recipe["model"]["vocab"] = {backend.id_to_token(old): new for new, old in enumerate(order)}
    return tokenizers.Tokenizer.from_str(json.dumps(recipe)), size


def respelt(ids: list[int], backend: tokenizers.Tokenizer, size: int) -> list[int]:
    """The same text in ids below `size`. Any other token is cut into the longest that are."""
    if max(ids) < size:
        return ids
    spelt = []
    for id in ids:
        rest = backend.id_to_token(id)
        while rest:
            starts = ((backend.token_to_id(rest[:end]), end) for end in range(len(rest), 0, -1))
            start, end = next((it, end) for it, end in starts if it is not None and it < size)
            spelt.append(start)
            rest = rest[end:]
    return spelt

"""Read neighbours in a packed row as one longer pair (Nguyen, Murray and Chiang 2021).

A corpus that is repeated then never looks quite the same, and a model learns to go on for as long
as its source does. The pairs keep their slots, so this costs no time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from jaxtyping import Bool

from flax_transformer.config import ModelConfig, TrainConfig
from flax_transformer.data.batches import Layout
from flax_transformer.data.packing import Lengths
from flax_transformer.data.scripts import UNSPACED_LETTER
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.data.tokenizing.tokens import Ids, TokenizedPairs, ranges
from flax_transformer.errors import InputError

Flags = Bool[np.ndarray, "pairs ..."]


@dataclass(frozen=True)
class Concatenation:
    chance: float  # that a pair continues the one before it
    tokenizer: Tokenizer
    spaces: Sequence[list[int]]  # in a source and in a target
    max_length: int

    def __call__(
        self, pairs: TokenizedPairs, layout: Layout, seed: Sequence[int], rows: slice = slice(None)
    ) -> tuple[TokenizedPairs, Layout]:
        """The pairs in these `rows` of a batch, some of them concatenated, and their layout."""
        continues = self._drawn(layout, seed, rows)
        layout = layout.only(rows)
        indices = layout.indices()
        ids, lengths = pairs.gather(indices), pairs.lengths[indices].astype(np.int64)
        starts = np.cumsum(lengths).reshape(-1, 2) - lengths
        has_space = self._has_space(ids, starts, lengths, continues)
        self._keep_within_limit(continues, lengths, has_space)

        # The text before a continuation loses its end token, or has a space in its place.
        for side, space in enumerate(self.spaces):
            spaced = np.flatnonzero(continues & has_space[:, side]) - 1
            ids[starts[spaced, side] + lengths[spaced, side] - 1] = space
            lengths[np.flatnonzero(continues & ~has_space[:, side]) - 1, side] -= 1

        # Each new pair has the sources of its old pairs, and then their targets.
        new_pair = np.cumsum(~continues) - 1
        order = np.argsort(2 * new_pair[:, None] + [0, 1], axis=None, kind="stable")
        ids = ids[ranges(starts.ravel()[order], lengths.ravel()[order])]
        lengths = np.add.reduceat(lengths, np.flatnonzero(~continues))
        sizes = lengths.sum(axis=1)
        begun = np.cumsum([0, *(~continues).tolist()])  # new pairs, before each old one
        edges = begun[np.cumsum([0, *map(len, layout.rows)])].tolist()
        new_rows = [range(start, end) for start, end in pairwise(edges)]
        new_pairs = TokenizedPairs(ids, np.cumsum(sizes) - sizes, lengths)
        return new_pairs, Layout(new_rows, layout.shape)

    def _drawn(self, layout: Layout, seed: Sequence[int], rows: slice) -> Flags:
        """Which pairs continue the one before. Every host draws for all rows, so hosts agree."""
        row = np.repeat(np.arange(len(layout.rows)), layout.row_sizes())
        continues = np.diff(row, prepend=-1) == 0
        continues[continues] = np.random.default_rng(seed).random(continues.sum()) < self.chance
        wanted = range(layout.shape.rows)[rows]
        return continues[(wanted.start <= row) & (row < wanted.stop)]

    def _has_space(self, ids: Ids, starts: Lengths, lengths: Lengths, continues: Flags) -> Flags:
        """Whether a space goes before each side of a continuation: not if its script has none."""
        has_space = np.zeros(lengths.shape, bool)
        for side, table in enumerate(self._token_bytes):
            tokens = table[ids[ranges(starts[continues, side], lengths[continues, side])]].tolist()
            edges = [0, *np.cumsum(lengths[continues, side]).tolist()]
            texts = (b"".join(tokens[start:end]) for start, end in pairwise(edges))
            if self.spaces[side]:
                has_space[continues, side] = list(map(_is_spaced, texts))
        return has_space

    def _keep_within_limit(self, continues: Flags, lengths: Lengths, has_space: Flags) -> None:
        """A pair starts afresh where continuing would take a side past `max_length`."""
        sources, targets = lengths.T.tolist()  # with those of the pairs that each continues
        source_growth, target_growth = (lengths + has_space - 1).T.tolist()
        for at in np.flatnonzero(continues).tolist():
            source = sources[at - 1] + source_growth[at]
            target = targets[at - 1] + target_growth[at]
            if source <= self.max_length and target <= self.max_length:
                sources[at], targets[at] = source, target
            else:
                continues[at] = False

    @cached_property
    def _token_bytes(self) -> list[np.ndarray]:
        """The bytes of every token, in a source and in a target."""
        ids = range(self.tokenizer.vocab_size)
        return [np.array(self.tokenizer.token_bytes(ids, side), object) for side in (False, True)]


def _is_spaced(text: bytes) -> bool:
    return text.isascii() or not UNSPACED_LETTER.search(text.decode(errors="ignore"))


def concatenation_for(
    tokenizer: Tokenizer, model: ModelConfig, train: TrainConfig
) -> Concatenation | None:
    if not train.concatenation:
        return None
    if train.batch_pairs or not is_plain(tokenizer):
        cause = "--batch-pairs" if train.batch_pairs else "a prefix or language tags"
        raise InputError(f"pairs cannot be concatenated with {cause}; leave out --concatenation")
    # A tokenizer that starts each text with a space itself gives none here.
    spaces = [tokenizer.encode([" "], is_target)[0][-2:-1] for is_target in (False, True)]
    return Concatenation(train.concatenation, tokenizer, spaces, model.max_length)


def is_plain(tokenizer: Tokenizer) -> bool:
    """Whether it adds only the end token. A prefix or a tag would end up in mid-sentence."""
    return all(tokenizer.encode([""], target) == [[tokenizer.eos_id]] for target in (False, True))

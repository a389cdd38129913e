"""Read neighbours in a packed row as one longer pair (Nguyen, Murray and Chiang 2021).

A corpus that is repeated then never looks quite the same, and a model learns to go on for as long
as its source does. The pairs keep their slots, so this costs no time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from flax_transformer.config import ModelConfig, TrainConfig
from flax_transformer.data.batches import Layout
from flax_transformer.data.corpus import Corpus
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.data.tokenizing.tokens import Ids, TokenizedPairs
from flax_transformer.errors import InputError


@dataclass(frozen=True)
class Concatenation:
    chance: float  # that a pair continues the one before it
    gaps: Sequence[list[int]]  # what takes the end token's place, in the source and in the target
    max_length: int

    def __call__(
        self, pairs: TokenizedPairs, layout: Layout, seed: Sequence[int]
    ) -> tuple[TokenizedPairs, Layout]:
        """The batch's pairs, some of them concatenated, and their layout in the same rows."""
        rng = np.random.default_rng(seed)
        new: list[tuple[Ids, Ids]] = []
        rows: list[list[int]] = [[] for _ in layout.rows]
        for row, indices in zip(rows, layout.rows, strict=True):
            for index in indices:
                if row and rng.random() < self.chance:
                    source, target = map(_concatenated, new[-1], self.gaps, pairs[index])
                    if max(len(source), len(target)) <= self.max_length:
                        new[-1] = source, target
                        continue
                row.append(len(new))
                new.append(pairs[index])
        return TokenizedPairs.from_ids(new), layout._replace(rows=rows)


def concatenation_for(
    corpus: Corpus, tokenizer: Tokenizer, model: ModelConfig, train: TrainConfig
) -> Concatenation | None:
    if not train.concatenation:
        return None
    if train.batch_pairs or not is_plain(tokenizer):
        cause = "--batch-pairs" if train.batch_pairs else "a prefix or language tags"
        raise InputError(f"pairs cannot be concatenated with {cause}; leave out --concatenation")
    gaps = []
    for is_target, texts in enumerate(zip(*corpus.sample(100), strict=True)):
        is_spaced = fmean(" " in text for text in texts) > 0.5
        (ids,) = tokenizer.encode([" " * is_spaced], bool(is_target))
        gaps.append(ids[-2:-1])  # none, if the tokenizer starts each text with a space itself
    return Concatenation(train.concatenation, gaps, model.max_length)


def is_plain(tokenizer: Tokenizer) -> bool:
    """Whether it adds only the end token. A prefix or a tag would end up in mid-sentence."""
    return all(tokenizer.encode([""], target) == [[tokenizer.eos_id]] for target in (False, True))


def _concatenated(first: Ids, gap: list[int], second: Ids) -> Ids:
    return np.array([*first[:-1], *gap, *second])

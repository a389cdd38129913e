"""Read neighbours in a packed row as one longer pair (Nguyen, Murray and Chiang 2021).

A corpus that is repeated then never looks quite the same, and a model learns to go on for as long
as its source does. The pairs keep their slots, so this costs no time.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import regex

from flax_transformer.config import ModelConfig, TrainConfig
from flax_transformer.data.batches import Layout
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.data.tokenizing.tokens import Ids, TokenizedPairs
from flax_transformer.data.variation import UNSPACED
from flax_transformer.errors import InputError

UNSPACED_LETTER = regex.compile(f"[{UNSPACED}]")


@dataclass(frozen=True)
class Concatenation:
    chance: float  # that a pair continues the one before it
    tokenizer: Tokenizer
    spaces: Sequence[list[int]]  # in a source and in a target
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
                    source, target = map(self._joined, new[-1], pairs[index], (False, True))
                    if max(len(source), len(target)) <= self.max_length:
                        new[-1] = source, target
                        continue
                row.append(len(new))
                new.append(pairs[index])
        return TokenizedPairs.from_ids(new), layout._replace(rows=rows)

    def _joined(self, first: Ids, second: Ids, is_target: bool) -> Ids:
        """A space takes the end token's place, unless the second text's script has none."""
        text = b"".join(self.tokenizer.token_bytes(second.tolist(), is_target))
        is_spaced = not UNSPACED_LETTER.search(text.decode(errors="ignore"))
        return np.array([*first[:-1], *self.spaces[is_target] * is_spaced, *second])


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

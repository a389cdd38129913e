"""A job's corpora as token ids, with their validation pairs held out. This needs no JAX."""

from dataclasses import dataclass, replace

import numpy as np

from flax_transformer.config import DataConfig
from flax_transformer.data.corpus import Corpus, Positions
from flax_transformer.data.directions import Direction, ValidationSet, validation_sets
from flax_transformer.data.mixture import Part, draws_of, parts_of
from flax_transformer.data.splitting import Split
from flax_transformer.data.summary import printable
from flax_transformer.data.tokenizing import tasks
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.data.tokenizing.tokens import TokenizedPairs, joined, tokenize, usable_pairs


@dataclass(frozen=True)
class EncodedCorpus:
    split: Split
    parts: list[Part]  # one for each corpus and direction
    tokenizers: dict[Direction, Tokenizer]  # one vocabulary, with the tags of each direction
    encoded: list[TokenizedPairs]  # each part's
    valid_sets: list[ValidationSet]
    too_long: Positions  # among the training pairs, in any direction
    usable: Corpus  # with the held-out pairs; its summary is the final account

    @property
    def tokenizer(self) -> Tokenizer:
        """That of the first direction, which the run saves."""
        return self.tokenizers[self.parts[0].direction]

    @property
    def pairs(self) -> TokenizedPairs:
        return joined(self.encoded)

    @property
    def draws(self) -> list[int]:
        """How many of an epoch's pairs come from each part."""
        return draws_of(self.parts, list(map(len, self.encoded)))

    @property
    def config(self) -> DataConfig:
        """With the languages spelt out, so that a run resumes even if its files are renamed."""
        config = self.split.training.config
        names = [part.direction.name for part in self.parts if not part.backwards]
        if config.is_mixture and all(names):
            return replace(config, languages=list(map(str, names)))
        return config

    def mixture_lines(self) -> list[str]:
        """The parts and the validation sets, if there are several."""
        lines = []
        if len(self.parts) > 1:
            for part, pairs, draws in zip(self.parts, self.encoded, self.draws, strict=True):
                name = " from ".join(filter(None, [part.direction.name, part.name]))
                drawn = "" if draws == len(pairs) else f", drawn {draws:,} times an epoch"
                lines.append(f"  {name}: {len(pairs):,} pairs{drawn}")
        if len(self.valid_sets) > 1:
            for each in self.valid_sets:
                lines.append(f"  validation set {each.name}: {len(each.pairs):,} pairs")
        return list(map(printable, lines))


def encode_corpus(split: Split, tokenizer: Tokenizer, max_length: int) -> EncodedCorpus:
    """`tokenizer` is set to the direction of the first corpus, and knows the others."""
    parts = parts_of(split.training)
    first, *others = dict.fromkeys(part.direction for part in parts)
    tokenizers = {first: tokenizer} | {each: tasks.directed(tokenizer, *each) for each in others}
    encoded = [
        tokenize(part.corpus, tokenizers[part.direction], max_length, part.backwards)
        for part in parts
    ]
    skipped = [part.start + pairs.skipped for part, pairs in zip(parts, encoded, strict=True)]
    too_long = np.unique(np.concatenate(skipped))
    usable = usable_pairs(split, too_long, tokenizer, max_length)
    return EncodedCorpus(
        split, parts, tokenizers, encoded, validation_sets(split), too_long, usable
    )

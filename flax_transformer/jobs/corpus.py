"""A job's corpora as token ids: the split, the tokenizer and the pairs. This needs no JAX."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from flax_transformer import runs
from flax_transformer.config import DataConfig, Request
from flax_transformer.data.corpus import Corpus, Positions
from flax_transformer.data.directions import Direction
from flax_transformer.data.mixture import (
    Part,
    ValidationSet,
    draws_of,
    parts_of,
    sample_of,
    validation_sets,
)
from flax_transformer.data.splitting import Sentences, Split, split_validation
from flax_transformer.data.summary import Pair, printable
from flax_transformer.data.tokenizing import extension, tasks
from flax_transformer.data.tokenizing.loading import SAMPLE_PAIRS, build_tokenizer
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.data.tokenizing.tokens import TokenizedPairs, joined, tokenize, usable_pairs
from flax_transformer.data.variation import LEAST_PAIRS, is_language
from flax_transformer.errors import note, warn

VARIATION = 0.15
CHECKED_PAIRS = 5000  # on which a base's tokenizer is tried
WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # a Han character or kana counts as one


@dataclass(frozen=True)
class EncodedCorpus:
    config: DataConfig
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
    config = split.training.config
    # Spelling out the languages lets a run resume even if its files are renamed.
    names = [part.direction.name for part in parts if not part.backwards]
    if config.is_mixture and all(names):
        config = replace(config, languages=list(map(str, names)))
    valid_sets = validation_sets(split)
    return EncodedCorpus(config, split, parts, tokenizers, encoded, valid_sets, too_long, usable)


def new_corpus(request: Request, flops: float = math.inf) -> EncodedCorpus:
    """For a new model, with a tokenizer that suits a run of at most `flops`."""
    config = request.settings.data
    split = split_validation(*runs.open_corpora(request, config))
    parts = parts_of(split.training)
    pairs = sample_of(parts, SAMPLE_PAIRS)
    texts = list(chain.from_iterable(pairs))
    config = request.fill(config, vocab_size=vocab_size(split.training.text_bytes, texts, flops))
    may_vary = request.fill(request.settings.train, variation=VARIATION).variation > 0
    will_vary = may_vary and len(split.training) >= LEAST_PAIRS and is_language(pairs)
    tokenizer = build_tokenizer(texts, config, texts[1::2], will_vary)
    tokenizer = _with_directions(tokenizer, parts, config.prefix)
    corpus = encode_corpus(split, tokenizer, request.settings.model.max_length)
    return replace(corpus, config=replace(corpus.config, vocab_size=config.vocab_size))


def vocab_size(text_bytes: int, sample: Sequence[str], flops: float) -> int:
    """Enough text to learn each entry from, and enough compute for the output layer.

    Entries beyond the corpus's own words would be whole phrases, which do not generalise.
    """
    texts = sample[:: len(sample) // 100_000 * 2 + 1]  # an odd stride takes in both languages
    words = {word for text in texts for word in WORD.findall(text)}
    size = min(3 * math.sqrt(text_bytes), 300 + len(words), 2.5 * flops**0.25, 32_000)
    return max(300, 100 * round(size / 100))


def corpus_for_base(request: Request, base: runs.SavedModel, seen: Sentences) -> EncodedCorpus:
    """For a fine-tuning. Its tokenizer is the base's, with the tokens that the corpus needs."""
    config = request.settings.data
    split = split_validation(*runs.open_corpora(request, config), seen)
    parts = parts_of(split.training)
    pairs = sample_of(parts, CHECKED_PAIRS)
    tokenizer = extension.suited_to(base.tokenizer, [target for _, target in pairs])

    is_lacking, unknown = _unknown_tokens(tokenizer, pairs)
    report = f"unknown tokens: {unknown}"
    if config.extend_vocab:
        needed = sample_of(parts, SAMPLE_PAIRS) + extension.covering(parts)
        tokenizer = extension.extended(tokenizer, needed)
    if added := tokenizer.vocab_size - base.tokenizer.vocab_size:
        is_lacking, unknown = _unknown_tokens(tokenizer, pairs)
        report += f"; with {added:,} tokens added, {unknown}"
    note(report)
    if is_lacking:
        remedy = "remove their characters" if config.extend_vocab else "leave out --no-extend-vocab"
        warn(f"{unknown} are unknown, so the model cannot learn them; {remedy}")
    tokenizer = _with_directions(tokenizer, parts, config.prefix)
    return encode_corpus(split, tokenizer, base.config.max_length)


def _unknown_tokens(tokenizer: Tokenizer, pairs: Sequence[Pair]) -> tuple[bool, str]:
    """Whether the pairs have any, and their share in words."""
    source = extension.unknown_rate(tokenizer, [source for source, _ in pairs], False)
    target = extension.unknown_rate(tokenizer, [target for _, target in pairs], True)
    words = f"{100 * source:.3g}% of the sources and {100 * target:.3g}% of the targets"
    return source + target > 0, words


def _with_directions(tokenizer: Tokenizer, parts: Sequence[Part], prefix: str | None) -> Tokenizer:
    directions = list(dict.fromkeys(part.direction for part in parts))
    return tasks.for_directions(tokenizer, directions, prefix)

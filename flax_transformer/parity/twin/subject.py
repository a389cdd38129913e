"""What is compared: a model's settings, its weights, and some sentence pairs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from flax_transformer.config import ModelConfig, SearchConfig
from flax_transformer.data.batches import Batch, Layout, fill_batch
from flax_transformer.data.packing import Shape
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.data.tokenizing.tokens import TokenizedPairs, encode_pairs
from flax_transformer.errors import InputError
from flax_transformer.fast.model import FastPaths, FastTransformer
from flax_transformer.interop.twin import Row, build_twin, weight_table
from flax_transformer.model import Transformer
from flax_transformer.model.weights import Params
from flax_transformer.parity.twin.precision import DTYPES, torch_device
from torch_reference.model import Transformer as Twin
from torch_reference.training import batches as twin_batches

Pair = tuple[list[int], list[int]]  # a source and its labels

PAIRS = 96  # enough to fill a packed batch
SAMPLE = 5  # pairs whose every intermediate value is compared
LONGEST_SOURCE, LONGEST_LABELS = 9, 11
SMALL = 200_000  # parameters
SMALL_OUTPUT, SMALL_HEAD = 29, 6

# No two axes have the same size, so that a mix-up of them cannot go unseen.
SMALL_MODEL: dict[str, Any] = {
    "src_vocab_size": 37,
    "tgt_vocab_size": 37,
    "embed_dim": 32,
    "num_layers": 2,
    "num_heads": 4,
}


@dataclass(frozen=True, eq=False)
class Subject:
    config: ModelConfig
    params: Params
    pairs: Sequence[Pair]
    seed: int = 0
    trained: bool = False
    fast: FastPaths | None = None  # None for the textbook model
    search: SearchConfig = field(default_factory=SearchConfig)

    @property
    def size(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.params))

    def flax(self, precision: str) -> tuple[Transformer, Params]:
        model = (
            self.fast_model(precision) if self.fast else Transformer(self.config, DTYPES[precision])
        )
        return model, self.weights(precision)

    def fast_model(self, precision: str) -> FastTransformer:
        return FastTransformer(self.config, DTYPES[precision], self.fast or FastPaths())

    def twin(self, precision: str) -> Twin:
        return build_twin(self.config, self.weights(precision), torch_device(), self.search)

    def weights(self, precision: str) -> Params:
        dtype = np.float64 if precision == "float64" else np.float32  # bf16 is for compute alone
        return jax.tree.map(lambda leaf: np.asarray(leaf, dtype), self.params)

    def with_settings(self, **settings: Any) -> "Subject":
        return replace(self, config=replace(self.config, **settings))

    def sample(self) -> Layout:
        """The first few pairs, one to a row."""
        pairs = self.pairs[:SAMPLE]
        source, target = (max(map(len, side)) for side in zip(*pairs, strict=True))
        return Layout([[i] for i in range(len(pairs))], Shape(len(pairs), source, target))

    def batches(self, layout: Layout) -> tuple[Batch, twin_batches.Batch]:
        """The same pairs twice: laid out by the trainer's code, and padded by the twin's."""
        pairs = [self.pairs[index] for row in layout.rows for index in row]
        index = iter(range(len(pairs)))
        rows = [[next(index) for _ in row] for row in layout.rows]
        return (
            fill_batch(TokenizedPairs.from_ids(pairs), layout._replace(rows=rows), self.config),
            twin_batches.pad_pairs(pairs, self.config, torch_device()),  # type: ignore[arg-type]
        )


def fresh_subject(config: ModelConfig, seed: int = 0) -> Subject:
    """Random weights. Biases and norm scales are random too, since 0 and 1 would hide faults."""
    rng = np.random.default_rng([seed, 0])

    def draw(row: Row) -> np.ndarray:
        noise = rng.standard_normal(row.flax_shape, np.float32)
        if noise.ndim > 1:
            return noise / math.sqrt(row.torch_shape[-1])
        centre = 1 if row.flax_name.endswith("scale") else 0
        return centre + 0.1 * noise

    params = unflatten_dict({row.flax_name: draw(row) for row in weight_table(config)}, sep=".")
    return Subject(config, params, random_pairs(config, PAIRS, seed), seed)


def with_texts(subject: Subject, texts: Sequence[tuple[str, str]], tokenizer: Tokenizer) -> Subject:
    """The subject with real pairs, shuffled. Those that it samples come from the shorter half."""
    limit = subject.config.max_length
    if not (encoded := encode_pairs(texts, tokenizer, limit)):
        raise InputError(f"every pair is longer than the model's {limit} tokens; give shorter ones")
    shuffled = (encoded[i] for i in np.random.default_rng(subject.seed).permutation(len(encoded)))
    pairs = [(source.tolist(), labels.tolist()) for source, labels in shuffled]
    usual = np.median([max(map(len, pair)) for pair in pairs])
    short = [i for i, pair in enumerate(pairs) if max(map(len, pair)) <= usual][:PAIRS]
    order = dict.fromkeys([*short, *range(len(pairs))])
    return replace(subject, pairs=[pairs[i] for i in order])


def random_pairs(config: ModelConfig, count: int, seed: int) -> list[Pair]:
    """Synthetic pairs of mixed lengths, in which the labels repeat the source."""
    rng = np.random.default_rng([seed, 1])
    special = [config.pad_id, config.start_id, config.eos_id]
    words = np.setdiff1d(np.arange(min(config.src_vocab_size, config.num_outputs)), special)
    longest = np.minimum([LONGEST_SOURCE, LONGEST_LABELS], config.max_length)
    lengths = rng.integers(2, longest + 1, (count, 2))
    lengths[0] = longest  # so every seed has the same shapes, and shares the compiled programs
    pairs = []
    for source_length, label_length in lengths:
        source = rng.choice(words if len(words) else [config.eos_id], source_length - 1)
        labels = np.resize(source, label_length - 1)
        pairs.append(([*source.tolist(), config.eos_id], [*labels.tolist(), config.eos_id]))
    return pairs


def miniature(subject: Subject) -> Subject:
    """A small, untrained model with the subject's options, and its sizes if they are small."""
    config = subject.config
    if subject.size <= SMALL:
        return replace(fresh_subject(config, subject.seed), search=subject.search)
    names = ("pad_id", "start_id", "eos_id")
    special = {name: getattr(config, name) for name in names}
    forced = subject.search.forced_first_id
    order = sorted({each for each in (*special.values(), forced) if each is not None})
    sizes: dict[str, Any] = dict(SMALL_MODEL, num_layers=1, num_decoder_layers=None, ff_dim=None)
    if config.src_vocab_size != config.tgt_vocab_size:
        sizes["src_vocab_size"] += 1
    sizes["head_size"] = config.head_size and SMALL_HEAD
    sizes["output_vocab_size"] = config.output_vocab_size and SMALL_OUTPUT
    sizes |= {name: order.index(value) for name, value in special.items()}
    search = replace(subject.search, forced_first_id=forced and order.index(forced))
    return replace(fresh_subject(replace(config, **sizes), subject.seed), search=search)

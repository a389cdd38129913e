"""What is compared: a model's settings, its weights, and some sentence pairs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax.traverse_util import unflatten_dict

from flax_transformer.config import DataConfig, ModelConfig, SearchConfig, settings_of
from flax_transformer.data.batches import Batch, Layout, fill_batch
from flax_transformer.data.corpus import open_corpus
from flax_transformer.data.packing import Shape
from flax_transformer.data.tokenizing.loading import build_tokenizer
from flax_transformer.data.tokenizing.tokens import TokenizedPairs, encode_pairs
from flax_transformer.errors import InputError
from flax_transformer.fast.model import FastPaths, FastTransformer
from flax_transformer.interop.twin import Row, build_twin, weight_table
from flax_transformer.model import Transformer
from flax_transformer.model.weights import Params
from flax_transformer.parity.difference import highest_precision
from flax_transformer.translator.jax_engine import load_checked
from torch_reference.model import Transformer as Twin
from torch_reference.training import batches as twin_batches

Pair = tuple[list[int], list[int]]  # a source and its labels

DTYPES = {"float64": jnp.float64, "float32": jnp.float32, "bf16": jnp.bfloat16}
PAIRS = 96  # enough to fill a packed batch
MOST_PAIRS = 20_000  # taken from a corpus
VOCAB_SIZE = 1000  # of a fresh model that reads one
SAMPLE = 5  # pairs whose every intermediate value is compared
LONGEST = 9, 11  # tokens in a synthetic source, and in its labels
SMALL = 200_000  # parameters

# No two axes have the same size, so that a mix-up of them cannot go unseen.
SMALL_MODEL: dict[str, Any] = {"embed_dim": 32, "num_layers": 2, "num_heads": 4}
SMALL_MODEL |= {"src_vocab_size": 37, "tgt_vocab_size": 37}
SMALL_OUTPUT, SMALL_HEAD = 29, 6


@contextmanager
def computing_in(precision: str) -> Iterator[None]:
    with jax.enable_x64(precision == "float64"), highest_precision():
        yield


def torch_device() -> str:
    """The twin joins the Flax model on a GPU."""
    return "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu"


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

    @cached_property
    def tokenized(self) -> TokenizedPairs:
        return TokenizedPairs.from_ids(self.pairs)

    @property
    def sample(self) -> Layout:
        """The first few pairs, one to a row."""
        lengths = self.tokenized.lengths[:SAMPLE]
        rows = [[index] for index in range(len(lengths))]
        return Layout(rows, Shape(len(rows), *lengths.max(0).tolist()))

    def batches(self, layout: Layout) -> tuple[Batch, twin_batches.Batch]:
        """The same pairs twice: laid out by the trainer's code, and padded by the twin's."""
        pairs = [self.pairs[index] for row in layout.rows for index in row]
        padded = twin_batches.pad_pairs(pairs, self.config, torch_device())  # type: ignore[arg-type]
        return fill_batch(self.tokenized, layout, self.config), padded

    def flax(self, precision: str) -> tuple[Any, Params]:
        dtype, weights = DTYPES[precision], self.weights(precision)
        if self.fast:
            return FastTransformer(self.config, dtype, self.fast), weights
        return Transformer(self.config, dtype), weights

    def twin(self, precision: str) -> Twin:
        return build_twin(self.config, self.weights(precision), torch_device(), self.search)

    def weights(self, precision: str) -> Params:
        dtype = np.float64 if precision == "float64" else np.float32  # bf16 is for compute alone
        return jax.tree.map(lambda leaf: np.asarray(leaf, dtype), self.params)

    def with_settings(self, **settings: Any) -> "Subject":
        return replace(self, config=replace(self.config, **settings))

    def without_dropout(self) -> "Subject":
        return self.with_settings(dropout=0.0, inner_dropout=None)

    def miniature(self) -> "Subject":
        """A small, untrained model with these options, and these sizes if they are small."""
        config, forced = self.config, self.search.forced_first_id
        if self.size <= SMALL:
            return replace(fresh_subject(config, self.seed), search=self.search)
        special = {name: getattr(config, name) for name in ("pad_id", "start_id", "eos_id")}
        order = sorted({each for each in (*special.values(), forced) if each is not None})
        sizes: dict[str, Any] = dict(SMALL_MODEL, num_layers=1, num_decoder_layers=None)
        sizes["ff_dim"] = None
        if config.src_vocab_size != config.tgt_vocab_size:
            sizes["src_vocab_size"] += 1
        sizes["head_size"] = config.head_size and SMALL_HEAD
        sizes["output_vocab_size"] = config.output_vocab_size and SMALL_OUTPUT
        sizes |= {name: order.index(value) for name, value in special.items()}
        search = replace(self.search, forced_first_id=forced and order.index(forced))
        return replace(fresh_subject(replace(config, **sizes), self.seed), search=search)


def chosen_subject(run: Path | None, data: Sequence[str], settings: Mapping[str, Any]) -> Subject:
    """A run's model or a random one, with the pairs of `data` or synthetic ones."""
    saved = None if run is None else load_checked(run)
    reading = DataConfig(vocab_size=VOCAB_SIZE, **settings_of(DataConfig, settings))
    texts = open_corpus(data, reading).sample(MOST_PAIRS) if data else []
    seed, model = settings.get("seed", 0), SMALL_MODEL | settings_of(ModelConfig, settings)
    if saved is not None:
        tokenizer, pairs = saved.tokenizer, random_pairs(saved.config, seed)
        subject = Subject(saved.config, saved.params, pairs, seed, True, search=saved.search)
    else:
        if texts:
            tokenizer = build_tokenizer([text for pair in texts for text in pair], reading)
            model |= dict.fromkeys(("src_vocab_size", "tgt_vocab_size"), tokenizer.vocab_size)
        subject = fresh_subject(ModelConfig(**model), seed)
    if not texts:
        return subject

    limit = subject.config.max_length
    if not (encoded := encode_pairs(texts, tokenizer, limit)):
        raise InputError(f"every pair is longer than the model's {limit} tokens; give shorter ones")
    # The first pairs, which most stages use, come from the shorter half.
    order, longest = np.random.default_rng(seed).permutation(len(encoded)), encoded.lengths.max(1)
    short = order[longest[order] <= np.median(longest)][:PAIRS]
    shuffled = (encoded[index] for index in dict.fromkeys([*short, *order]))
    return replace(subject, pairs=[(src.tolist(), labels.tolist()) for src, labels in shuffled])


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
    return Subject(config, params, random_pairs(config, seed), seed)


def random_pairs(config: ModelConfig, seed: int) -> list[Pair]:
    """Synthetic pairs of mixed lengths, in which the labels repeat the source."""
    rng = np.random.default_rng([seed, 1])
    special = [config.pad_id, config.start_id, config.eos_id]
    words = np.setdiff1d(np.arange(min(config.src_vocab_size, config.num_outputs)), special)
    longest = np.minimum(LONGEST, config.max_length)
    lengths = rng.integers(2, longest + 1, (PAIRS, 2))
    lengths[0] = longest  # so every seed has the same shapes, and shares the compiled programs
    pairs = []
    for source_length, label_length in lengths:
        source = rng.choice(words if len(words) else [config.eos_id], source_length - 1)
        labels = np.resize(source, label_length - 1)
        pairs.append(([*source.tolist(), config.eos_id], [*labels.tolist(), config.eos_id]))
    return pairs

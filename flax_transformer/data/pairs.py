"""The steps of `train` from a file to batches, on plain lists of pairs, for a loop of one's own."""

from collections.abc import Iterable, Iterator
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

from flax_transformer.config import READING, DataConfig, ModelConfig, TrainConfig, gather_settings
from flax_transformer.data.batches import Batch, Position, fill_batch, make_batches, read_from
from flax_transformer.data.corpus import open_corpus
from flax_transformer.data.summary import Pair, excerpt
from flax_transformer.data.tokenizing.loading import build_tokenizer
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.data.tokenizing.tokens import encode_pairs
from flax_transformer.errors import InputError, note, warn

SETTINGS = (*READING, "keep_copies", "drop_duplicates", "max_length_ratio")


def read_pairs(source: str | Path, *, held_out: bool = False, **settings: Any) -> list[Pair]:
    """The (source, target) pairs of anything that `--data` takes.

    `settings` are those of `train` for reading, such as `columns="en,de"`. With `held_out`, a
    built-in corpus gives the pairs that training never sees.
    """
    corpus = open_corpus([source], reading_config(settings), held_out)
    if corpus.summary.dropped:
        note("\n".join(corpus.summary.lines()))
    return list(corpus)


def reading_config(settings: dict[str, Any]) -> DataConfig:
    if unused := sorted(settings.keys() - SETTINGS):
        raise InputError(f"reading takes {', '.join(SETTINGS)}, not {unused[0]}")
    return DataConfig(**settings)


def train_tokenizer(pairs: Iterable[Pair], vocab_size: int = DataConfig.vocab_size) -> Tokenizer:
    """A byte-level BPE for both languages. A small corpus may give fewer entries than asked for."""
    texts = list(chain.from_iterable(zip(*sides_of(pairs), strict=True)))
    return build_tokenizer(texts, DataConfig(vocab_size=vocab_size))


def batches_of(
    pairs: Iterable[Pair],
    tokenizer: Tokenizer,
    *,
    batch_tokens: int | None = None,
    batch_pairs: int | None = None,
    max_length: int = ModelConfig.max_length,
    epochs: int | None = None,
    seed: int = TrainConfig.seed,
) -> Iterator[Batch]:
    """Shuffled batches, for `epochs` passes or without end, in few shapes so that compiles are few.

    They are packed to `batch_tokens` slots, or else padded rows of `batch_pairs` pairs.
    """
    sizes = {"batch_tokens": batch_tokens, "batch_pairs": batch_pairs}
    config = TrainConfig(**gather_settings(sizes | {"epochs": epochs, "seed": seed}))
    tokens = encode_pairs(list(zip(*sides_of(pairs), strict=True)), tokenizer, max_length)
    if not len(tokens):
        raise InputError(f"there is no pair of at most {max_length} tokens to make batches of")
    if too_long := len(tokens.skipped):
        warn(f"{too_long:,} pairs are longer than {max_length} tokens, and are left out")
    layouts = read_from(make_batches(tokens.lengths, config), Position())
    wanted = takewhile(lambda item: item[1].epoch != epochs, layouts)
    return (fill_batch(tokens, layout, tokenizer) for layout, _ in wanted)


def sides_of(pairs: Iterable[Pair]) -> tuple[list[str], list[str]]:
    """The sources, and the targets."""
    if isinstance(pairs, str | Path):
        raise InputError(f"give a list of pairs, such as read_pairs({str(pairs)!r})")
    pairs = list(pairs)
    for number, pair in enumerate(pairs, 1):
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not is_pair or not all(isinstance(text, str) for text in pair):
            raise InputError(f"pair {number} is {excerpt(pair)}, not a (source, target) of texts")
    return [source for source, _ in pairs], [target for _, target in pairs]

"""A new run's tokenizer: learnt from its corpora, or its base's, with what they need added."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from flax_transformer.config import DataConfig
from flax_transformer.data.corpus import Corpus
from flax_transformer.data.mixture import Part, sample_of
from flax_transformer.data.summary import Pair
from flax_transformer.data.tokenizing import extension, tasks
from flax_transformer.data.tokenizing.tokenizer import (
    SAMPLE_PAIRS,
    FastTokenizer,
    Tokenizer,
    build_tokenizer,
)
from flax_transformer.errors import note, warn
from flax_transformer.jobs import defaults

CHECKED_PAIRS = 5000  # on which a base's tokenizer is tried


def learnt(
    training: Corpus, parts: Sequence[Part], chosen: Mapping[str, Any], rate: float
) -> tuple[Tokenizer, DataConfig]:
    """A tokenizer sized for a device of `rate` FLOPs a second, and the config with that size."""
    texts = list(chain.from_iterable(sample_of(parts, SAMPLE_PAIRS)))
    budget = defaults.with_budget(chosen, bool(training.builtins))
    size = defaults.default_vocab_size(training.text_bytes, texts, budget, rate)
    config = replace(training.config, vocab_size=chosen.get("vocab_size", size))
    return build_tokenizer(texts, config, targets=texts[1::2]), config


def adapted(base: Tokenizer, parts: Sequence[Part], extend: bool) -> Tokenizer:
    """A base model's tokenizer for these parts. It says how much of their text is unknown."""
    pairs = sample_of(parts, CHECKED_PAIRS)
    if isinstance(bare := tasks.bare(base), FastTokenizer):
        base = tasks.rewrapped(base, bare.suited_to([target for _, target in pairs]))
    tokenizer = extension.extended(base, sample_of(parts, SAMPLE_PAIRS)) if extend else base

    rates = _unknown_rates(base, pairs)
    report = f"unknown tokens: {_shares(rates)}"
    if tokenizer is not base:
        rates = _unknown_rates(tokenizer, pairs)
        report += (
            f"; with {tokenizer.vocab_size - base.vocab_size:,} tokens added, {_shares(rates)}"
        )
    note(report)
    if any(rates):
        remedy = (
            "remove their characters from the corpus" if extend else "leave out --no-extend-vocab"
        )
        warn(f"{_shares(rates)} are unknown, so the model cannot learn them; {remedy}")
    return tokenizer


def _unknown_rates(tokenizer: Tokenizer, pairs: Sequence[Pair]) -> list[float]:
    sides = ([pair[side] for pair in pairs] for side in (0, 1))
    return [extension.unknown_rate(tokenizer, texts, bool(at)) for at, texts in enumerate(sides)]


def _shares(rates: Sequence[float]) -> str:
    source, target = (f"{100 * rate:.3g}%" for rate in rates)
    return f"{source} of the sources and {target} of the targets"

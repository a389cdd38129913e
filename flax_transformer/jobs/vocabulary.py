"""A new run's tokenizer: learnt from its corpora, or its base's, with what they need added."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from flax_transformer.config import Request
from flax_transformer.data.corpus import Corpus
from flax_transformer.data.mixture import Part, parts_of, sample_of
from flax_transformer.data.summary import Pair
from flax_transformer.data.tokenizing import extension, tasks
from flax_transformer.data.tokenizing.loading import SAMPLE_PAIRS, build_tokenizer
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.data.variation import LEAST_PAIRS, is_language
from flax_transformer.errors import note, warn

CHECKED_PAIRS = 5000  # on which a base's tokenizer is tried
WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # a Han character or kana counts as one


def learn_tokenizer(
    training: Corpus, request: Request, flops: float = math.inf
) -> tuple[Tokenizer, int]:
    """A tokenizer for a run of at most `flops`, and the size that was asked of it."""
    parts = parts_of(training)
    pairs = sample_of(parts, SAMPLE_PAIRS)
    texts = list(chain.from_iterable(pairs))
    size = request.chosen.get("vocab_size") or vocab_size(training.text_bytes, texts, flops)
    config = replace(training.config, vocab_size=size)
    will_vary = len(training) >= LEAST_PAIRS and is_language(pairs)
    for_copying = will_vary and request.chosen.get("variation") != 0
    tokenizer = build_tokenizer(texts, config, texts[1::2], for_copying)
    return _with_directions(tokenizer, parts, config.prefix), size


def vocab_size(text_bytes: int, sample: Sequence[str], flops: float) -> int:
    """Enough text to learn each entry from, and enough compute for the output layer.

    Entries beyond the corpus's own words would be whole phrases, which do not generalise.
    """
    texts = sample[:: len(sample) // 100_000 * 2 + 1]  # an odd stride takes in both languages
    words = {word for text in texts for word in WORD.findall(text)}
    size = min(3 * math.sqrt(text_bytes), 300 + len(words), 2.5 * flops**0.25, 32_000)
    return max(300, 100 * round(size / 100))


def adapt_tokenizer(base: Tokenizer, training: Corpus) -> Tokenizer:
    """A base model's tokenizer for this corpus. It says how much of the text is unknown."""
    parts, extend = parts_of(training), training.config.extend_vocab
    pairs = sample_of(parts, CHECKED_PAIRS)
    base = extension.suited_to(base, [target for _, target in pairs])
    tokenizer = base
    if extend:
        needed = sample_of(parts, SAMPLE_PAIRS) + extension.covering(parts)
        tokenizer = extension.extended(base, needed)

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
    return _with_directions(tokenizer, parts, training.config.prefix)


def _with_directions(tokenizer: Tokenizer, parts: Sequence[Part], prefix: str | None) -> Tokenizer:
    directions = list(dict.fromkeys(part.direction for part in parts))
    return tasks.for_directions(tokenizer, directions, prefix)


def _unknown_rates(tokenizer: Tokenizer, pairs: Sequence[Pair]) -> list[float]:
    sides = ([pair[side] for pair in pairs] for side in (0, 1))
    return [extension.unknown_rate(tokenizer, texts, bool(at)) for at, texts in enumerate(sides)]


def _shares(rates: Sequence[float]) -> str:
    source, target = (f"{100 * rate:.3g}%" for rate in rates)
    return f"{source} of the sources and {target} of the targets"

"""Sizes that follow from the corpus and the budget. What the user chose always wins.

The machine's speed counts only under `minutes`, so any other budget gets the same sizes everywhere.
"""

import bisect
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from flax_transformer.config import ModelConfig, Request, TrainConfig
from flax_transformer.data.packing import Lengths
from flax_transformer.devices.hardware import Hardware, training_rate
from flax_transformer.jobs.corpus import EncodedCorpus
from flax_transformer.model.counts import count_parameters, training_flops

# Width, and layers in each stack.
SIZES = ((64, 2), (96, 2), (128, 2), (192, 3), (256, 3), (384, 4), (512, 6), (1024, 6))
THIN_UP_TO = 192  # these widths learn more in the time with a feed-forward of 2 × the width
START_UP_SECONDS = 30
DEFAULT_EPOCHS = 20
BUILTIN_STEPS = 2000  # about 2½ minutes on two cores
FINAL_SCORE_COST = 2e10  # pairs × parameters, up to which the final score takes all pairs
MOST_SCORED = 3000
FEWEST_SCORED = 64  # sharing the time for validation leaves each set this many pairs


def budget_for(config: TrainConfig, corpus: EncodedCorpus) -> TrainConfig:
    """`config`, with a budget if the user gave none. That is never a time."""
    if config.budget:
        return config
    if corpus.split.whole.builtins:
        return replace(config, steps=BUILTIN_STEPS)
    return replace(config, epochs=DEFAULT_EPOCHS)


def flops_within(minutes: float | None, hardware: Hardware, rate: float | None = None) -> float:
    """What training gets of these minutes, at `rate` FLOPs a second or else as measured."""
    if not minutes:
        return math.inf
    seconds = max(60 * minutes - START_UP_SECONDS, 30 * minutes)
    return seconds * (rate or training_rate(hardware))


@dataclass(frozen=True)
class Sizing:
    """How much of a corpus a budget gets through, and the sizes that suit that."""

    request: Request
    budget: TrainConfig
    lengths: Lengths
    flops: float = math.inf

    @cached_property
    def corpus_tokens(self) -> int:
        return int(self.lengths.sum(dtype=np.int64))

    @property
    def sample(self) -> Lengths:
        return self.lengths[:: len(self.lengths) // 10_000 + 1]

    @property
    def length_ratio(self) -> float:
        """Target tokens for each source token."""
        return float(self.sample[:, 1].sum() / self.sample[:, 0].sum())

    @property
    def counted_tokens(self) -> float:
        """Those that the steps or the epochs allow."""
        budget = self.budget
        if not budget.steps:
            return (budget.epochs or math.inf) * self.corpus_tokens
        if budget.batch_pairs:
            return budget.steps * budget.batch_pairs * self.corpus_tokens / len(self.lengths)
        filled = self.request.fill(budget, batch_tokens=_batch_for_steps(budget.steps))
        return budget.steps * filled.batch_tokens

    def tokens(self, model: ModelConfig) -> float:
        """Those that this model would train on."""
        if self.flops == math.inf:
            return self.counted_tokens
        flops_per_token = training_flops(model, self.sample) / self.sample.sum()
        return min(self.counted_tokens, self.flops / flops_per_token)

    def epochs(self, model: ModelConfig) -> float:
        return self.tokens(model) / self.corpus_tokens

    def largest_model(self, form: ModelConfig) -> ModelConfig:
        """`form` in the largest of `SIZES` that the corpus and the budget can train."""

        def is_too_large(model: ModelConfig) -> bool:
            # Repeats teach less and less, and a model too large for its corpus memorises it.
            epochs = self.epochs(model)
            most_per_token = min(epochs / 1.5, 1.1 * math.sqrt(epochs), 12)
            return count_parameters(model) > most_per_token * self.corpus_tokens

        models = [self._sized(form, width, layers) for width, layers in SIZES]
        return models[max(bisect.bisect_left(models, True, key=is_too_large) - 1, 0)]

    def _sized(self, form: ModelConfig, width: int, layers: int) -> ModelConfig:
        """`form` at about this size, fitted around any sizes that the user chose."""
        chosen = self.request.chosen
        if "embed_dim" in chosen:
            width = form.embed_dim
            _, layers = min(SIZES, key=lambda size: abs(size[0] - width))
        elif "num_heads" in chosen:
            width = math.ceil(width / form.num_heads) * form.num_heads
        most_heads = 4 if width <= 256 else width // 64
        heads = max(count for count in range(1, most_heads + 1) if width % count == 0)
        ff_dim = 2 * width if "embed_dim" not in chosen and width <= THIN_UP_TO else None
        if form.gated:  # a gate is a third matrix, so two thirds have as many weights
            ff_dim = 16 * math.ceil((ff_dim or 4 * width) / 24)
        return self.request.fill(
            form, embed_dim=width, num_layers=layers, num_heads=heads, head_size=None, ff_dim=ff_dim
        )

    def dropout(self, model: ModelConfig) -> float:
        """Dropout slows learning, and pays only once the corpus is repeated."""
        epochs = self.epochs(model)
        return 0.0 if epochs < 3 else 0.1 if epochs < 10 else 0.2 if epochs < 50 else 0.3

    def batch_tokens(self, model: ModelConfig, least: int = 0) -> int:
        """Longer runs take both larger batches and more steps. An epoch has at least 32."""
        tokens, steps = self.tokens(model), self.budget.steps
        if steps and tokens == self.counted_tokens:
            batch = _batch_for_steps(steps)
        else:
            size = min(max(math.sqrt(tokens), 512), 65_536)
            unit = max(_power_of_2(size) // 4, 512)
            batch = unit * round(size / unit)
        return min(max(batch, least), max(256, _power_of_2(self.corpus_tokens / 32)))

    def valid_pairs(self, model: ModelConfig, one_in: int, least: int) -> int:
        """One for every `one_in` pairs that are trained on. Each costs about two of those."""
        trained = self.epochs(model) * len(self.lengths)
        return int(np.clip(trained / one_in, least, TrainConfig.valid_pairs))

    def with_validation(
        self, config: TrainConfig, corpus: EncodedCorpus, model: ModelConfig, pairs: int | None
    ) -> TrainConfig:
        """Share out `pairs` among the validation sets, and pick the score to keep weights by."""
        if pairs:
            share = max(pairs // max(len(corpus.valid_sets), 1), min(pairs, FEWEST_SCORED))
            config = self.request.fill(config, valid_pairs=share)
        affordable = min(int(FINAL_SCORE_COST / count_parameters(model)), MOST_SCORED)
        scored = sum(min(len(each.pairs), config.valid_pairs) for each in corpus.valid_sets)
        return self.request.fill(
            config,
            final_pairs=max(config.valid_pairs, affordable),
            keep_by=keep_by(scored, len(self.lengths)),
        )


def keep_by(scored_pairs: int, corpus_pairs: int) -> Literal["bleu", "chrf"]:
    """BLEU rests on matches of four words, which few pairs or a weak model leave to chance."""
    return "bleu" if scored_pairs >= 500 and corpus_pairs >= 20_000 else "chrf"


def _batch_for_steps(steps: int) -> int:
    return int(np.clip(_power_of_2(steps / 2), 1024, 16_384))


def _power_of_2(number: float) -> int:
    return 2 ** round(math.log2(number))

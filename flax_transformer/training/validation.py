"""Loss, BLEU, chrF and sample translations on held-out pairs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import jax
import numpy as np

from flax_transformer.config import BEAM, SavedConfig, SearchConfig, TrainConfig
from flax_transformer.data.batches import Layout, fill_batch
from flax_transformer.data.directions import Direction, ValidationSet
from flax_transformer.data.packing import Shape, choose_shape, pack
from flax_transformer.data.tokenizing.tasks import steered
from flax_transformer.data.tokenizing.tokenizer import Tokenizer, written
from flax_transformer.data.tokenizing.tokens import encode_pairs
from flax_transformer.errors import warn
from flax_transformer.fast.search.buckets import search_all
from flax_transformer.fast.training.loss import validation_loss
from flax_transformer.model import Transformer
from flax_transformer.model.weights import Params
from flax_transformer.text.bleu import bleu, chrf, length_ratio
from flax_transformer.training.length_penalty import MOST_PAIRS

METRICS = ("valid_loss", "bleu", "chrf")
SAMPLES = 3
BATCH_TOKENS = 4096


@dataclass(frozen=True)
class Scores:
    """Of one validation set; or the means over several, with each one's own in `sets`."""

    valid_loss: float
    bleu: float
    chrf: float
    samples: list[dict[str, Any]]
    sets: Mapping[str, "Scores"] = field(default_factory=dict)

    def rank(self, keep_by: str) -> list[float]:
        """Higher is better, and the loss decides a tie. Below 1, BLEU is only noise."""
        scores = {"bleu": self.bleu if self.bleu >= 1 else 0.0, "chrf": self.chrf, "loss": 0.0}
        return [scores[keep_by], -self.valid_loss]

    def as_row(self) -> dict[str, Any]:
        """For the metrics. A set's keys are such as `bleu/en:de`."""
        row = {key: getattr(self, key) for key in METRICS}
        for name, own in self.sets.items():
            row |= {f"{key}/{name}": getattr(own, key) for key in METRICS}
        return row | {"samples": self.samples}


class Validator:
    """Scores weights on at most `valid_pairs` of each set, always the same ones."""

    def __init__(
        self,
        model: Transformer,
        tokenizers: Mapping[Direction, Tokenizer],
        sets: Sequence[ValidationSet],
        config: TrainConfig,
        search: SearchConfig,
    ) -> None:
        scorers = (
            SetScorer(model, tokenizers[each.direction], each, config, search) for each in sets
        )
        self.scorers = [each for each in scorers if each.pairs]
        self.pairs = [pair for each in self.scorers for pair in each.pairs]
        self.size = sum(each.size for each in self.scorers)
        if self.scorers:
            # One shape and one width for all, since a compile costs more than the padding does.
            lengths = np.concatenate([each.tokens.lengths for each in self.scorers])
            shape = choose_shape(lengths, min(BATCH_TOKENS, self.size))
            for each in self.scorers:
                each.lay_out(shape, width=int(lengths[:, 0].max()))

    def __call__(self, params: Params) -> Scores:
        params = jax.device_put(params)
        sets = {each.name: each(params) for each in self.scorers}
        if len(sets) == 1:
            return sets.popitem()[1]
        samples = [
            sample | {"set": name}
            for name, own in sets.items()
            for sample in own.samples[: math.ceil(SAMPLES / len(sets))]
        ]
        means = {key: fmean(getattr(own, key) for own in sets.values()) for key in METRICS}
        return Scores(**means, samples=samples, sets=sets)

    def length_ratio(self, params: Params, penalty: float) -> float:
        """The length of beam search's translations over their references', averaged over sets."""
        pairs = math.ceil(MOST_PAIRS / len(self.scorers))
        return fmean(each.length_ratio(params, penalty, pairs) for each in self.scorers)


class SetScorer:
    """Scores weights on one validation set, in the direction of its `tokenizer`."""

    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizer,
        valid: ValidationSet,
        config: TrainConfig,
        search: SearchConfig,
    ) -> None:
        directed = steered(SavedConfig(model.config, search), tokenizer)
        self.model = model.clone(config=directed.model)
        self.name, self.tokenizer, self.smoothing = valid.name, tokenizer, config.label_smoothing
        self.search, pairs = replace(directed.search, beam=1, cut_short=True), valid.pairs
        order = np.random.default_rng(0).permutation(len(pairs))[: config.valid_pairs].tolist()
        self.tokens = encode_pairs([pairs[i] for i in order], tokenizer, model.config.max_length)
        if too_long := len(self.tokens.skipped):
            warn(f"{too_long} validation pairs are too long, and are not scored ({self.name})")
        self.pairs = [pairs[i] for i in np.delete(order, self.tokens.skipped).tolist()]
        self.size = int(self.tokens.lengths.sum())

    def lay_out(self, shape: Shape, width: int) -> None:
        """Pack the pairs in `shape` for the loss. Search will pad their sources to `width`."""
        rows = pack(self.tokens.lengths, shape.source, shape.target)
        layouts = [Layout(rows[i : i + shape.rows], shape) for i in range(0, len(rows), shape.rows)]
        self.batches = [fill_batch(self.tokens, layout, self.model.config) for layout in layouts]
        self.width = width

    def __call__(self, params: Params) -> Scores:
        sources, references = zip(*self.pairs, strict=True)
        translations = self._translate(params, sources, self.search, self.width)
        samples = [
            {"source": sources[i], "reference": references[i], "translation": translations[i]}
            for i in range(min(SAMPLES, len(sources)))
        ]
        scores = bleu(translations, references)[0], chrf(translations, references)
        return Scores(self.loss(params), *scores, samples)

    def length_ratio(self, params: Params, penalty: float, pairs: int) -> float:
        """The longest sources are left out, since their width would set the cost of all."""
        lengths = self.tokens.lengths[: len(self.pairs), 0]
        width = int(np.quantile(lengths, 0.95))
        usual = [self.pairs[i] for i in np.flatnonzero(lengths <= width)[:pairs]]
        sources, references = zip(*usual, strict=True)
        search = replace(self.search, beam=BEAM, length_penalty=penalty)
        translations = self._translate(params, sources, search, width)
        return length_ratio(translations, references)

    def _translate(
        self, params: Params, sources: Sequence[str], search: SearchConfig, width: int
    ) -> list[str]:
        found = search_all(self.model, params, self.tokenizer.encode(sources), search, width)
        return [written(self.tokenizer, best.ids).strip() for (best,) in found]

    def loss(self, params: Params) -> float:
        return validation_loss(self.model, params, self.batches, self.smoothing)

"""Scoring weights during training: the loss, and the BLEU and chrF of greedy translations."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from flax_transformer import runs
from flax_transformer.config import ModelConfig
from flax_transformer.data.batches import Batch, Layout, fill_batch
from flax_transformer.data.directions import ValidationSet
from flax_transformer.data.packing import Shape, choose_shape, pack
from flax_transformer.data.summary import Pair
from flax_transformer.data.tokenizing.tasks import steered
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.data.tokenizing.tokens import TokenizedPairs, encode_pairs
from flax_transformer.errors import warn
from flax_transformer.fast.training.loss import validation_loss
from flax_transformer.jobs.job import Job
from flax_transformer.model import Transformer
from flax_transformer.model.weights import Params
from flax_transformer.text.bleu import bleu, chrf
from flax_transformer.training.scores import SAMPLES, Scores
from flax_transformer.translator import Translator

BATCH_TOKENS = 4096


class ScoredSet(NamedTuple):
    name: str
    tokenizer: Tokenizer  # set to its direction
    pairs: list[Pair]
    tokens: TokenizedPairs


def shuffled(pairs: Sequence[Pair]) -> list[Pair]:
    """Always in the same order, so that the first few are a fair and steady sample."""
    return [pairs[i] for i in np.random.default_rng(0).permutation(len(pairs))]


class Validator:
    """Scores weights on at most `valid_pairs` of each validation set, always the same ones."""

    def __init__(self, job: Job, model: Transformer) -> None:
        self.model, self.settings = model, job.settings
        sets = (_scored_part(job, each) for each in job.corpus.valid_sets)
        self.sets = [each for each in sets if each.pairs]
        if self.sets:
            # One shape and one width for all, since a compile costs more than the padding does.
            lengths = np.concatenate([each.tokens.lengths for each in self.sets])
            self.shape = choose_shape(lengths, min(BATCH_TOKENS, int(lengths.sum())))
            self.width = int(lengths[:, 0].max())

    def __call__(self, params: Params) -> Scores:
        params = jax.device_put(params)
        return Scores.mean({each.name: self._score(params, each) for each in self.sets})

    def _score(self, params: Params, scored: ScoredSet) -> Scores:
        settings = steered(self.settings.saved, scored.tokenizer)
        saved = runs.SavedModel.of(settings, params, scored.tokenizer)
        translate = Translator.from_saved(saved, self.width).pipeline(beam=1, cut_short=True)
        sources, references = zip(*scored.pairs, strict=True)
        translations = [best.text for best, *_ in translate(sources)]
        samples = [
            {"source": sources[i], "reference": references[i], "translation": translations[i]}
            for i in range(min(SAMPLES, len(sources)))
        ]
        batches = _batches(scored.tokens, self.shape, settings.model)
        loss = validation_loss(self.model, params, batches, self.settings.train.label_smoothing)
        return Scores(
            loss, bleu(translations, references)[0], chrf(translations, references), samples
        )


def _scored_part(job: Job, valid: ValidationSet) -> ScoredSet:
    tokenizer = job.corpus.tokenizers[valid.direction]
    pairs = shuffled(valid.pairs)[: job.train.valid_pairs]
    tokens = encode_pairs(pairs, tokenizer, job.model.max_length)
    if too_long := set(tokens.skipped.tolist()):
        warn(f"{len(too_long)} validation pairs are too long to choose weights by ({valid.name})")
    fitting = [pair for number, pair in enumerate(pairs) if number not in too_long]
    return ScoredSet(valid.name, tokenizer, fitting, tokens)


def _batches(tokens: TokenizedPairs, shape: Shape, model: ModelConfig) -> list[Batch]:
    rows = pack(tokens.lengths, shape.source, shape.target)
    layouts = [Layout(rows[i : i + shape.rows], shape) for i in range(0, len(rows), shape.rows)]
    return [fill_batch(tokens, layout, model) for layout in layouts]

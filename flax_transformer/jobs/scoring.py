"""Scoring weights: by greedy search during training, and at the end just as `evaluate` would."""

import math
from collections.abc import Iterator
from functools import cache, partial
from itertools import chain, starmap
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import jax
import numpy as np

from flax_transformer import runs
from flax_transformer.config import LENGTH_PENALTY
from flax_transformer.data.batches import Layout, fill_batch
from flax_transformer.data.packing import choose_shape, pack
from flax_transformer.data.summary import Pair
from flax_transformer.data.tokenizing.tasks import steered
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.data.tokenizing.tokens import TokenizedPairs, encode_pairs
from flax_transformer.decoding.length_penalty import fit_length_penalty
from flax_transformer.errors import note, warn
from flax_transformer.fast.training.loss import validation_loss
from flax_transformer.jobs.job import Job
from flax_transformer.model import Transformer
from flax_transformer.model.weights import Params
from flax_transformer.runs.files import write_json
from flax_transformer.text.bleu import bleu, chrf, length_ratio
from flax_transformer.training.budget import Budget
from flax_transformer.training.scores import SAMPLES, Scores
from flax_transformer.translator import Translator

BATCH_TOKENS = 4096
BLOCK = 256  # pairs of all sets; the penalty is fitted on the first block
FEWEST_TO_FIT = 64  # the length of fewer pairs says more about them than about the model


class Sample(NamedTuple):
    """The pairs of a validation set that are scored."""

    name: str
    tokenizer: Tokenizer  # set to its direction
    pairs: list[Pair]


def samples_of(job: Job, most: int) -> list[Sample]:
    """Always shuffled in the same order, so that the first few pairs are a fair, steady sample."""
    samples = []
    for name, direction, pairs in job.corpus.valid_sets:
        order = np.random.default_rng(0).permutation(len(pairs))[:most]
        samples.append(Sample(name, job.corpus.tokenizers[direction], [pairs[i] for i in order]))
    return samples


class Validator:
    """Gives the loss, and the BLEU and chrF of greedy translations, always on the same pairs."""

    def __init__(self, job: Job, model: Transformer) -> None:
        self.model, self.settings = model, job.settings
        self.sets: list[tuple[Sample, TokenizedPairs]] = []
        for name, tokenizer, pairs in samples_of(job, job.train.valid_pairs):
            tokens = encode_pairs(pairs, tokenizer, job.model.max_length)
            if too_long := set(tokens.skipped.tolist()):
                warn(f"{len(too_long)} validation pairs are too long to choose weights by ({name})")
            if fitting := [pair for number, pair in enumerate(pairs) if number not in too_long]:
                self.sets.append((Sample(name, tokenizer, fitting), tokens))
        if self.sets:
            # One shape and one width for all, since a compile costs more than the padding does.
            lengths = np.concatenate([tokens.lengths for _, tokens in self.sets])
            self.shape = choose_shape(lengths, min(BATCH_TOKENS, int(lengths.sum())))
            self.width = int(lengths[:, 0].max())

    def __call__(self, params: Params) -> Scores:
        score = partial(self._score, jax.device_put(params))
        return Scores.mean({sample.name: score(sample, tokens) for sample, tokens in self.sets})

    def _score(self, params: Params, sample: Sample, tokens: TokenizedPairs) -> Scores:
        settings = steered(self.settings.saved, sample.tokenizer)
        saved = runs.SavedModel.of(settings, params, sample.tokenizer)
        translate = Translator.from_saved(saved, self.width).pipeline(beam=1, cut_short=True)
        sources, references = zip(*sample.pairs, strict=True)
        found = [best.text for best, *_ in translate(sources)]
        shown = [
            {"source": sources[i], "reference": references[i], "translation": found[i]}
            for i in range(min(SAMPLES, len(sources)))
        ]
        shape = self.shape
        rows = pack(tokens.lengths, shape.source, shape.target)
        layouts = [Layout(rows[i : i + shape.rows], shape) for i in range(0, len(rows), shape.rows)]
        batches = [fill_batch(tokens, layout, settings.model) for layout in layouts]
        loss = validation_loss(self.model, params, batches, self.settings.train.label_smoothing)
        return Scores(loss, bleu(found, references)[0], chrf(found, references), shown)


def score_run(run: Path, job: Job, step: int, budget: Budget, refit: bool) -> None:
    """Fit the length penalty, and score as many blocks of pairs as the time allows, or else one."""
    if not (samples := samples_of(job, job.train.final_pairs)):
        return
    saved = runs.load_model(run)
    saved = saved._replace(params=jax.device_put(saved.params))
    block = min(math.ceil(BLOCK / len(samples)), max(job.train.valid_pairs, FEWEST_TO_FIT))
    # With one width for all sources, beam search compiles once.
    sources = (each.tokenizer.encode([source for source, _ in each.pairs]) for each in samples)
    width = min(max(len(ids) for each in sources for ids in each), job.model.max_length)
    translators = [
        Translator.from_saved(saved._replace(tokenizer=each.tokenizer), width) for each in samples
    ]

    @cache
    def translated(number: int, start: int, penalty: float) -> list[str]:
        sources = [source for source, _ in samples[number].pairs[start : start + block]]
        found = translators[number].pipeline(length_penalty=penalty)(sources)
        return [best.text for best, *_ in found]

    def first(count: int, penalty: float) -> Iterator[tuple[list[str], list[str]]]:
        """Each set's first translations, and their references."""
        for number, sample in enumerate(samples):
            references = [target for _, target in sample.pairs[:count]]
            blocks = (translated(number, at, penalty) for at in range(0, len(references), block))
            yield list(chain.from_iterable(blocks)), references

    penalty, sizes = saved.search.length_penalty, [len(each.pairs) for each in samples]
    can_fit = job.train.fit_length_penalty and sum(sizes) >= FEWEST_TO_FIT
    if can_fit and (refit or penalty == LENGTH_PENALTY):
        penalty = fit_length_penalty(lambda it: fmean(starmap(length_ratio, first(block, it))))
        runs.write_length_penalty(run, penalty)
        note(f"length penalty for beam search: {penalty:g}")

    for count in range(block, max(sizes) + block, block):
        scored = list(first(count, penalty))
        if budget.is_spent():
            break
    score = runs.Score(
        bleu=fmean(bleu(*each)[0] for each in scored),
        chrf=fmean(chrf(*each) for each in scored),
        pairs=sum(len(references) for _, references in scored),
        step=step,
        search=f"beam {saved.search.beam}",
    )
    write_json(run / runs.SCORE, score)

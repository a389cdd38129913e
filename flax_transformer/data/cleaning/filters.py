"""The steps of cleaning, from the surest to the least sure. Each learns from what is left."""

from collections.abc import Sequence
from itertools import chain
from math import log, sqrt
from random import Random

import numpy as np
import regex
from jaxtyping import Bool

from flax_transformer.data.cleaning.alignment import GAINS, Aligner, Subwords
from flax_transformer.data.cleaning.classifier import Features, NoiseModel
from flax_transformer.data.cleaning.languages import Languages
from flax_transformer.data.corpus import Corpus, Positions, repeats, spread
from flax_transformer.data.progress import progress
from flax_transformer.data.summary import Drop, Pair
from flax_transformer.errors import warn

Marks = Bool[np.ndarray, " pairs"]
Pairs = Sequence[Pair]

FEWEST = 200  # pairs to learn from
LANGUAGE_PAIRS = 20_000  # that the languages are learnt from
ALIGNED_BYTES = 10_000_000  # of text that the aligner learns from
SPOILT_PAIRS = 8000  # that the classifier learns from
FOLDS = 5
BLOCK = 10_000  # pairs in memory at once
MANY_SOURCES = 4  # for one target
# Good pairs may look cut short or shifted too, so these verdicts need better odds than even.
CUT_ODDS, SHIFT_ODDS = 5, 3

_BODY = regex.compile(r"(?s).*[^\s\p{P}]|.+")  # a text less its final punctuation
_WORD_START = regex.compile(r"\d+|(?<!\p{Latin})\p{Latin}{3,4}")


def without_noise(corpus: Corpus) -> Corpus:
    """The good pairs of one source. Its summary says why each other one was dropped."""
    corpus = corpus.without(repeats(corpus.whole_column("hashes")), Drop.DUPLICATE)
    for step in _wrong_languages, _mismatches:
        if len(corpus) < FEWEST:
            warn(f"{len(corpus)} pairs are too few to learn from, so bad ones may be kept")
            break
        left = np.ones(len(corpus), bool)
        for reason, is_marked in step(corpus).items():  # a pair counts under its first reason
            corpus = corpus.without(np.flatnonzero(is_marked[left]), reason)
            left &= ~is_marked
    return corpus


def _wrong_languages(corpus: Corpus) -> dict[Drop, Marks]:
    languages, verdicts = Languages(corpus.sample(LANGUAGE_PAIRS)), []
    with progress("checking languages", len(corpus), "pairs") as advance:
        for block in _blocks(np.arange(len(corpus))):
            verdicts.append(languages.judge(corpus.take(block)))
            advance(len(block))
    swapped, foreign = map(np.concatenate, zip(*verdicts, strict=True))
    sources, targets = corpus.whole_column("sentences").T  # hashes that ignore case and punctuation
    copied = foreign & (sources == targets)
    return {Drop.COPY: copied, Drop.SWAPPED: swapped, Drop.WRONG_LANGUAGE: foreign}


def _mismatches(corpus: Corpus) -> dict[Drop, Marks]:
    targets = corpus.whole_column("hashes")[:, 1]
    _, target_of, counts = np.unique(targets, return_inverse=True, return_counts=True)
    num_sources = counts[target_of]
    is_repeated = num_sources >= MANY_SOURCES
    usual = np.flatnonzero(~is_repeated)
    taught = usual if len(usual) >= FEWEST else np.arange(len(corpus))

    features, (originals, *spoilt) = _cross_validated(corpus, taught)
    model = NoiseModel(originals, spoilt)
    ratios = model.ratios(features)
    unrelated, shifted, cut_bare, cut_with_ending = (ratios * model.prior_odds).T
    misaligned = unrelated + shifted / SHIFT_ODDS
    cut = cut_bare + cut_with_ending
    # Of the many sources of one target, the prior is that a single one is right.
    is_wrong = (ratios[:, 0] * num_sources > 1) | (misaligned > 1)
    return {
        Drop.REPEATED_TARGET: is_repeated & is_wrong,
        Drop.CUT_SHORT: (cut > CUT_ODDS) & (cut > misaligned),
        Drop.MISALIGNED: misaligned > 1,
    }


def _cross_validated(corpus: Corpus, taught: Positions) -> tuple[Features, list[Features]]:
    """The features of every pair, and those of each version that `_spoilt` makes of a sample.

    To an aligner, any pair that it has learnt from looks well aligned. So the corpus is dealt into
    folds, and each is judged by an aligner that has learnt from the others.
    """
    affordable = ALIGNED_BYTES * len(corpus) // corpus.text_bytes
    taught = taught[spread(len(taught), max(affordable, FEWEST))]
    # The sample is dealt in runs of four, so that neighbours stay together.
    fold_of = np.searchsorted(taught, np.arange(len(corpus))) // 4 % FOLDS
    samples = [corpus.take(taught[fold_of[taught] == fold]) for fold in range(FOLDS)]
    subwords = Subwords(list(chain(*samples)))
    batches = [[tokens for _, *tokens in subwords.batches(sample)] for sample in samples]

    real, spoilt, chance = [], [], Random(0)
    with progress("aligning", len(corpus), "pairs") as advance:
        for fold in range(FOLDS):
            aligner = Aligner(list(chain(*batches[:fold], *batches[fold + 1 :])), subwords.sizes)
            own = taught[fold_of[taught] == fold]
            pairs, *around = _with_neighbours(corpus, own[spread(len(own), SPOILT_PAIRS // FOLDS)])
            versions = _spoilt(pairs, around[0], chance)
            spoilt.append([_features(each, around, subwords, aligner) for each in versions])
            for block in _blocks(np.flatnonzero(fold_of == fold)):
                pairs, *around = _with_neighbours(corpus, block)
                real.append(_features(pairs, around, subwords, aligner))
                advance(len(block))
    by_fold = np.argsort(fold_of, kind="stable")  # the order in which the pairs were judged
    features = np.concatenate(real)[np.argsort(by_fold)]
    return features, list(map(np.concatenate, zip(*spoilt, strict=True)))


def _with_neighbours(corpus: Corpus, positions: Positions) -> list[Pairs]:
    """The pairs at these positions, those just before them, and those just after."""
    return [corpus.take((positions + step).clip(0, len(corpus) - 1)) for step in (0, -1, 1)]


def _spoilt(pairs: Pairs, previous: Pairs, chance: Random) -> list[Pairs]:
    """Five versions of the pairs, which differ in the target.

    That is their own; an unrelated one; their neighbour's; the start of their own; and that start
    with their final punctuation.
    """
    versions = []
    for (source, target), before in zip(pairs, previous, strict=True):
        unrelated = chance.choice(pairs)[1]
        shifted = unrelated if before[0] == source or before[1] == target else before[1]
        body = _BODY.findall(target)[0]
        pieces = regex.findall(r"\s*\S+" if " " in body else "(?s).", body)
        start = "".join(pieces[: max(1, round(len(pieces) * chance.uniform(0.35, 0.65)))])
        targets = target, unrelated, shifted, start, start + target[len(body) :]
        versions.append([(source, each) for each in targets])
    return list(zip(*versions, strict=True))


def _features(
    pairs: Pairs, neighbours: Sequence[Pairs], subwords: Subwords, aligner: Aligner
) -> Features:
    def evidence(sources: Pairs) -> Features:
        """That each of these pairs' sources is translated by our target."""
        joined = [(theirs[0], ours[1]) for theirs, ours in zip(sources, pairs, strict=True)]
        indices, *sides = zip(*subwords.batches(joined), strict=True)
        found = np.concatenate(list(map(aligner.evidence, *sides)))
        return found[np.argsort(np.concatenate(indices))]

    own = evidence(pairs)
    # Where lines have slipped, a target fits the source above or below better than its own.
    fits = [each[:, GAINS].sum(axis=1) for each in (own, *map(evidence, neighbours))]
    slip = (np.maximum(fits[1], fits[2]) - fits[0]).clip(min=0)
    surface = [_surface(source, target) for source, target in pairs]
    return np.column_stack([own, slip, surface]).astype(np.float32)


def _surface(source: str, target: str) -> list[float]:
    """What needs no aligner: lengths, shared names and numbers, and final punctuation."""
    ours, theirs = (set(_WORD_START.findall(text.lower())) for text in (source, target))
    shared, lone_numbers = len(ours & theirs), sum(map(str.isdigit, ours ^ theirs))
    endings = source[-1].isalnum(), target[-1].isalnum()
    return [log(len(source) / len(target)), sqrt(shared), sqrt(lone_numbers), *endings]


def _blocks(positions: Positions) -> list[Positions]:
    return np.split(positions, range(BLOCK, len(positions), BLOCK))

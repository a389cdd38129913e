"""Which pairs to validate on: ones whose sentences the model meets nowhere in training."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt

from flax_transformer.data.checks import warn_if_reversed
from flax_transformer.data.corpus import Corpus, Positions, open_corpus, spread
from flax_transformer.data.summary import Pair, excerpt
from flax_transformer.errors import warn

Sentences = UInt[np.ndarray, " sorted"]  # their hashes

VALID_SHARE = 0.05
MOST_VALID = 1000
FEW_VALID = 100  # with fewer, two checkpoints' scores differ mostly by chance
CANDIDATES = 100_000  # validation pairs are sought among this many, which bounds the memory
UNKNOWN = np.zeros(1, np.uint64)  # among a model's sentences: it trained on others too


class Split(NamedTuple):
    whole: Corpus
    held: Positions  # in `whole`; none if the validation pairs come from elsewhere
    given: Corpus | None  # those from elsewhere
    training: Corpus
    valid: list[Pair]


def split_validation(corpus: Corpus, valid: Corpus | None, seen: Sentences | None = None) -> Split:
    """The split of a new run. `seen` is what its model has trained on already."""
    seen = UNKNOWN[:0] if seen is None else seen
    if valid is None and UNKNOWN[0] in seen[:1]:
        warn(
            "what the base model trained on is unknown, so it may have seen the held-out pairs, "
            "which makes their scores too high; give --valid with pairs that are new to it"
        )
    if valid := valid or _builtin_valid(corpus):
        if not corpus.config.is_mixture:  # there, each is compared with its own corpus
            warn_if_reversed(corpus.stores[0], valid.stores[0])
        split = restore_split(corpus, valid, np.zeros(0, int))
        if (leaks := _leaks(valid.whole_column("sentences"), corpus, seen)).any():
            row, side = np.argwhere(leaks)[0]
            warn(
                f"{leaks.any(axis=1).sum():,} of {len(valid):,} validation pairs have a sentence "
                f"that also occurs in training, such as {excerpt(split.valid[row][side])}; "
                "this overlap makes validation scores too high"
            )
    else:
        split = restore_split(corpus, None, _held_out(corpus, seen))
        for part, held in zip(corpus.parts, corpus.in_parts(split.held), strict=True):
            if split.valid and not len(held):
                name = part.stores[0].layout.name
                warn(f"no pair of {name} can be held out, so it is not scored; give --valid")
    if not split.valid:
        warn("no pair can be held out without sharing a sentence with training; give --valid")
    elif len(split.valid) < FEW_VALID:
        warn(
            f"too few validation pairs ({len(split.valid)}) to choose a checkpoint by, so the "
            f"choice is partly chance; give --valid with at least {FEW_VALID}"
        )
    return split


def restore_split(corpus: Corpus, valid: Corpus | None, held: Positions | None) -> Split:
    """The split of a run that has begun. A run of format 1 recorded no positions."""
    if valid := valid or _builtin_valid(corpus):
        return Split(corpus, np.zeros(0, int), valid, corpus, list(valid))
    positions = _separable(corpus, plain=True) if held is None else held[held < len(corpus)]
    pairs = corpus.take(positions)
    distinct = pairs if held is None else list(dict.fromkeys(pairs))
    return Split(corpus, positions, None, corpus.without(positions), distinct)


def _builtin_valid(corpus: Corpus) -> Corpus | None:
    names = [f"builtin:{name}" for name in dict.fromkeys(corpus.builtins)]
    return open_corpus(names, corpus.config, held_out=True) if names else None


def _held_out(corpus: Corpus, seen: Sentences) -> Positions:
    """Format 1's choice if that is sound, so that a seed keeps its losses."""
    held = _separable(corpus, plain=True)
    pairs = corpus.column_at("sentences", held)
    has_repeats = len(np.unique(pairs, axis=0)) < len(pairs)
    if len(held) and not has_repeats and not _leaks(pairs, corpus.without(held), seen).any():
        return held
    return _separable(corpus, plain=False, barred=_holding(corpus, "sentences", seen))


def _leaks(pairs: np.ndarray, training: Corpus, seen: Sentences) -> Bool[np.ndarray, "pairs 2"]:
    known = np.unique(pairs)
    shared = [np.unique(it[_among(it, known)]) for it in training.column("sentences")]
    return np.isin(pairs, np.concatenate(shared)) | _among(pairs, seen)


def _separable(corpus: Corpus, plain: bool, barred: Positions | None = None) -> Positions:
    """About a twentieth of each part, which shares no sentence, on either side, with the rest.

    Pairs that share a sentence are linked, and a linked group is held out whole or not at all.
    The `plain` choice takes a tag for part of its sentence, and counts each repeat of a pair.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    field = "hashes" if plain else "sentences"
    allowed = corpus if barred is None else corpus.without(barred)
    if not len(allowed):
        return np.zeros(0, int)
    candidates = _candidates(allowed, field)
    hashes = allowed.column_at(field, candidates)
    sentences, ends, uses = np.unique(hashes, return_inverse=True, return_counts=True)
    ends = ends.reshape(-1, 2)
    links = coo_array((np.ones(len(ends), bool), tuple(ends.T)), shape=(len(sentences),) * 2)
    _, group_of_sentence = connected_components(links, directed=False)
    tried = list(map(len, allowed.in_parts(candidates)))
    rows = np.column_stack([ends, np.repeat(np.arange(len(tried)), tried)])
    counted = rows if plain else np.unique(rows, axis=0)
    sizes = np.zeros((group_of_sentence.max() + 1, len(tried)), int)  # a group's pairs in each part
    np.add.at(sizes, (group_of_sentence[counted[:, 0]], counted[:, 2]), 1)
    for block in corpus.column(field):
        np.subtract.at(uses, np.searchsorted(sentences, block[_among(block, sentences)]), 1)
    closed = np.setdiff1d(group_of_sentence, group_of_sentence[uses < 0])
    # Groups are numbered by their lowest hash, which puts big ones first; so shuffle them.
    closed = np.random.RandomState(0).permutation(closed)
    distinct_share = sizes.sum(axis=0) / np.maximum(tried, 1)
    whole, free = (np.array([len(part) for part in it.parts]) for it in (corpus, allowed))
    smallest = [min(column[column > 0], default=0) for column in sizes[closed].T]
    wanted = np.maximum((VALID_SHARE * whole * distinct_share).astype(int), smallest)
    room = np.minimum(wanted, (free * distinct_share).astype(int) // 2).clip(max=MOST_VALID)
    chosen = closed[_fitting(sizes[closed], room, whole)]
    held = candidates[np.isin(group_of_sentence[ends[:, 0]], chosen)]
    return held if barred is None else restored(held, barred)


def _fitting(
    sizes: Int[np.ndarray, "groups parts"],
    room: Int[np.ndarray, " parts"],
    part_sizes: Int[np.ndarray, " parts"],
) -> list[int]:
    """Groups that fill each part's room. Those of small parts go first, lest others fill theirs."""
    smallest_part = np.where(sizes > 0, part_sizes, part_sizes.max()).min(axis=1)
    chosen = []
    for group in np.argsort(smallest_part, kind="stable").tolist():
        if (sizes[group] <= room).all():
            chosen.append(group)
            if not (room := room - sizes[group]).any():
                break
    return chosen


def restored(positions: Positions, removed: Positions) -> Positions:
    """Positions in `corpus.without(removed)`, as positions in `corpus`."""
    return positions + np.searchsorted(removed - np.arange(len(removed)), positions, side="right")


def _candidates(corpus: Corpus, field: str) -> Positions:
    """A small corpus whole. Of a large one, a sample and the pairs linked to it."""
    if len(corpus) <= CANDIDATES:
        return np.arange(len(corpus))
    sizes = list(map(len, corpus.parts))
    starts = accumulate(sizes[:-1], initial=0)
    samples = (at + spread(size, CANDIDATES // 20) for at, size in zip(starts, sizes, strict=True))
    candidates = np.concatenate(list(samples))
    for _ in range(2):
        linked = _holding(corpus, field, np.unique(corpus.column_at(field, candidates)))
        candidates = np.union1d(candidates, linked[:CANDIDATES])
    return candidates


def _holding(corpus: Corpus, field: str, sentences: Sentences) -> Positions:
    return corpus.where(field, lambda block: _among(block, sentences).max(axis=1))


def _among(hashes: np.ndarray, known: Sentences) -> Bool[np.ndarray, "pairs 2"]:
    if not len(known):
        return np.zeros(hashes.shape, bool)
    return known[np.searchsorted(known, hashes).clip(max=len(known) - 1)] == hashes

"""Which pairs to validate on: ones whose sentences the model meets nowhere in training."""

from collections import Counter
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt

from flax_transformer.data.corpus import Corpus, Positions, open_corpus, repeats, spread
from flax_transformer.data.directions import check_directions
from flax_transformer.data.store import hashes_of
from flax_transformer.data.summary import Pair, excerpt
from flax_transformer.errors import InputError, note, warn

Sentences = UInt[np.ndarray, " sorted"]  # their hashes

VALID_SHARE = 0.05
MOST_VALID = 1000
FEW_VALID = 100  # with fewer, two checkpoints' scores differ mostly by chance
CANDIDATES = 100_000  # validation pairs are sought among this many, which bounds the memory
UNKNOWN = np.zeros(1, np.uint64)  # among a model's sentences: it trained on others too


class Split(NamedTuple):
    whole: Corpus
    held: Positions  # the pairs of `whole` that are not trained on
    given: Corpus | None  # the validation pairs, if they come from elsewhere
    training: Corpus
    valid: list[Pair]


def split_validation(corpus: Corpus, valid: Corpus | None, seen: Sentences | None = None) -> Split:
    """The split of a new run. `seen` is what its model has trained on already."""
    check_directions(corpus, valid)
    _warn_of_markers(corpus)
    seen = UNKNOWN[:0] if seen is None else seen
    if valid is None and UNKNOWN[0] in seen[:1]:
        warn(
            "what the base model trained on is unknown, so it may have seen the held-out pairs, "
            "which makes their scores too high; give --valid with pairs that are new to it"
        )
    if valid := valid or _builtin_valid(corpus):
        split = restore_split(corpus, valid, _also_in(valid, corpus))
        _warn_of_overlap(valid, split.training, seen)
    else:
        split = restore_split(corpus, None, _held_out(corpus, seen))
        validated = corpus.validated
        for part, held in zip(validated.parts, validated.in_parts(split.held), strict=True):
            if split.valid and not len(held):
                name = part.stores[0].layout.name
                warn(f"no pair of {name} can be held out, so it is not scored; give --valid")
    left_out = split.held if split.given else split.held[split.held >= len(corpus.validated)]
    if len(left_out):
        note(f"training pairs left out because they repeat validation text: {len(left_out):,}")
    if not split.valid:
        warn("no pair can be held out without sharing a sentence with training; give --valid")
    elif len(split.valid) < FEW_VALID:
        warn(
            f"too few validation pairs ({len(split.valid)}) to choose a checkpoint by, so the "
            f"choice is partly chance; give --valid with at least {FEW_VALID}"
        )
    return split


def restore_split(corpus: Corpus, valid: Corpus | None, held: Positions) -> Split:
    """The split that leaves the pairs at `held` out of training."""
    valid = valid or _builtin_valid(corpus)
    held = held[held < len(corpus)]
    own_pairs = corpus.take(held[held < len(corpus.validated)])
    pairs = list(valid or dict.fromkeys(own_pairs))
    return Split(corpus, held, valid, corpus.without(held), pairs)


def _warn_of_markers(corpus: Corpus) -> None:
    """A side that is the same in over a tenth of all pairs, as `__NULL__` may be."""
    sample = corpus.sample(2000)
    texts = [Counter(side).most_common(1)[0][0] for side in zip(*sample, strict=True)]
    hashes = hashes_of(text.encode() for text in texts)
    counts = np.sum([(block == hashes).sum(axis=0) for block in corpus.column("hashes")], axis=0)
    for name, text, count in zip(["source", "target"], texts, counts, strict=True):
        if count > max(1, len(corpus) / 10):
            warn(
                f"the {name} is {excerpt(text)} in {count:,} of {len(corpus):,} pairs; if "
                "that marks a missing side, remove those pairs, or the model will learn it"
            )


def _builtin_valid(corpus: Corpus) -> Corpus | None:
    names = [f"builtin:{name}" for name in corpus.builtins[: len(corpus.validated.stores)]]
    return open_corpus(list(dict.fromkeys(names)), corpus.config, held_out=True) if names else None


def _also_in(valid: Corpus, corpus: Corpus) -> Positions:
    """The training pairs that are validation pairs too, either way round.

    Those that differ in case or punctuation count as well, if they are enough to move a score.
    A train-only pair counts if either side does, since its other side may be synthetic.
    """

    def matching(field: str) -> Positions:
        # The sum of two hashes is a hash of the pair that ignores their order.
        known = np.unique(valid.whole_column(field).sum(axis=1))
        return corpus.where(field, lambda block: _among(block.sum(axis=1), known))

    alike = matching("sentences")
    held = alike if len(alike) > len(valid) / 100 else matching("untagged")
    sharing = _holding(corpus, "sentences", np.unique(valid.whole_column("sentences")))
    held = np.union1d(held, sharing[sharing >= len(corpus.validated)])
    for part, shared in zip(corpus.parts, corpus.in_parts(held), strict=True):
        if len(shared) > len(part) / 2:
            raise InputError(
                f"{len(shared):,} of the {len(part):,} pairs of {part.stores[0].layout.name} are "
                "also --valid pairs, which are never trained on; give --valid other pairs, or "
                "leave it out so that a few are held out"
            )
    return held


def _warn_of_overlap(valid: Corpus, training: Corpus, seen: Sentences) -> None:
    known = np.unique(valid.whole_column("sentences"))
    shared = [np.unique(block[_among(block, known)]) for block in training.column("sentences")]
    in_training = _holding(valid, "sentences", np.unique(np.concatenate(shared)))
    if len(overlaps := np.union1d(in_training, _seen_before(valid, seen))):
        source, _ = valid.take(overlaps[:1])[0]
        warn(
            f"{len(overlaps):,} of {len(valid):,} validation pairs, such as {excerpt(source)}, "
            "have a sentence that is also trained on; this overlap raises the validation scores"
        )


def _seen_before(corpus: Corpus, seen: Sentences) -> Positions:
    """A model may list a sentence as it was written, or without its case and punctuation."""
    return np.union1d(_holding(corpus, "untagged", seen), _holding(corpus, "sentences", seen))


def _held_out(corpus: Corpus, seen: Sentences) -> Positions:
    """The validation pairs, and any pairs of a train-only source that share their sentences."""
    validated = corpus.validated
    held = separable(validated, "sentences", barred=_seen_before(validated, seen))
    return _holding(corpus, "sentences", np.unique(validated.column_at("sentences", held)))


def separable(
    corpus: Corpus, field: str, barred: Positions | None = None, count_repeats: bool = False
) -> Positions:
    """About a twentieth of each part, which shares no sentence, on either side, with the rest.

    Two sentences are the same if their hashes in `field` are. Pairs that share a sentence form a
    group, which is held out whole or not at all. A group with a `barred` pair is never held out.
    Only `runs/migrate.py` gives another `field` or `count_repeats`, to find an old run's split.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    barred = np.zeros(0, int) if barred is None else barred
    allowed = corpus.without(barred)
    if not len(allowed):
        return np.zeros(0, int)

    # The groups are the components of a graph, in which each pair links its two sentences.
    candidates = _candidates(allowed, field)
    hashes = allowed.column_at(field, candidates)
    sentences, links, uses = np.unique(hashes, return_inverse=True, return_counts=True)
    links = links.reshape(-1, 2)
    graph = coo_array((np.ones(len(links), bool), tuple(links.T)), shape=(len(sentences),) * 2)
    num_groups, group_of_sentence = connected_components(graph, directed=False)
    group_of_pair = group_of_sentence[links[:, 0]]

    # A group is closed if no pair beyond the candidates uses one of its sentences.
    for block in corpus.column(field):
        np.subtract.at(uses, np.searchsorted(sentences, block[_among(block, sentences)]), 1)
    closed = np.setdiff1d(group_of_sentence, group_of_sentence[uses < 0])
    # Groups are numbered by their lowest hash, which puts big ones first; so shuffle them.
    closed = np.random.RandomState(0).permutation(closed)

    # How many pairs each group has in each part.
    tried = list(map(len, allowed.in_parts(candidates)))
    part_of_pair = np.repeat(np.arange(len(tried), dtype=np.uint64), tried)
    counts = np.ones(len(candidates), int)
    if not count_repeats:
        texts = allowed.column_at("hashes", candidates)
        counts[repeats(np.column_stack([texts, part_of_pair]))] = 0
    sizes = np.zeros((num_groups, len(tried)), int)
    np.add.at(sizes, (group_of_pair, part_of_pair), counts)

    # Each part gives its share, or at least its smallest group, but never over half of its pairs.
    distinct_share = sizes.sum(axis=0) / np.maximum(tried, 1)
    whole, free = (np.array([len(part) for part in it.parts]) for it in (corpus, allowed))
    smallest = [min(column[column > 0], default=0) for column in sizes[closed].T]
    wanted = np.maximum((VALID_SHARE * whole * distinct_share).astype(int), smallest)
    room = np.minimum(wanted, (free * distinct_share).astype(int) // 2).clip(max=MOST_VALID)
    chosen = closed[_fitting(sizes[closed], room, whole)]
    return restored(candidates[np.isin(group_of_pair, chosen)], barred)


def _fitting(
    sizes: Int[np.ndarray, "groups parts"],
    room: Int[np.ndarray, " parts"],
    part_sizes: Int[np.ndarray, " parts"],
) -> list[int]:
    """Groups that fill each part's room. Small parts, which have few groups, choose first."""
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


def _among(hashes: np.ndarray, known: Sentences) -> Bool[np.ndarray, "..."]:
    if not len(known):
        return np.zeros(hashes.shape, bool)
    return known[np.searchsorted(known, hashes).clip(max=len(known) - 1)] == hashes

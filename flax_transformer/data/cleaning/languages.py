"""Which texts are not in the language of their side, with no list of languages.

A side's texts are clustered by their character n-grams (a mixture of naive Bayes models). Clusters
about different topics still share their common words; a cluster that does not is another language.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations, compress

import numpy as np
import regex
from jaxtyping import Bool, Float
from scipy.sparse import csr_array

from flax_transformer.data.scripts import UNSPACED
from flax_transformer.data.summary import Pair

BUCKETS = 2**17  # that n-grams are hashed into
LONGEST = 300  # characters of a text that are looked at
ROUNDS = 4
# The first clusters are these quantiles of likelihood, so that a rare language gets one of its own.
QUANTILES = [0.005, 0.015, 0.04, 0.1, 0.25, 0.5, 0.75]
FOREIGN = 0.7  # the share of words that a cluster in another language has to itself
FEWEST_WORDS = 30  # distinct ones of its own; a cluster with fewer is a template, not a language
MARGIN = 0.15  # by which another language must be likelier, in nats for each n-gram

_LETTERS = regex.compile(r"[\p{L}\p{M}]+")
# In a script with no spaces, each character counts as a word.
_WORD = regex.compile(rf"[{UNSPACED}]|{_LETTERS.pattern}")


class Languages:
    """The language of the sources, that of the targets, and any others in a sample of pairs."""

    def __init__(self, sample: Sequence[Pair]) -> None:
        # Swapped pairs are a minority, so the two sides as they stand can already tell them.
        sources, targets = (_ngrams([pair[side] for pair in sample]) for side in (0, 1))
        model = _log_probabilities(np.vstack([sources.sum(axis=0), targets.sum(axis=0)]))
        is_upright = (sources - targets) @ (model[:, 0] - model[:, 1]) > -1
        sides = [_Side(texts) for texts in zip(*compress(sample, is_upright), strict=True)]
        self.are_distinct = _foreign_share(sides[0].words, sides[1].words) > 0.3
        self.models = []  # for each side: its language, the other side's, and then any others
        for own, other in sides, sides[::-1]:
            counts = np.vstack([own.main, other.main, own.foreign])
            self.models.append(_log_probabilities(counts))

    def judge(self, pairs: Sequence[Pair]) -> tuple[Bool[np.ndarray, " pairs"], ...]:
        """Which pairs have their sides swapped, and which have a side in a wrong language."""
        opposite, foreign = [], []
        for side, model in enumerate(self.models):
            ngrams = _ngrams([pair[side] for pair in pairs])
            scores = (ngrams @ model) / ngrams.sum(axis=1)[:, None]
            gains = scores[:, 1:] - scores[:, :1]
            if not self.are_distinct:
                gains[:, 0] = 0
            opposite.append(gains[:, 0])
            foreign.append(gains.max(axis=1) > MARGIN)
        swapped = (np.minimum(*opposite) > 0) & (np.maximum(*opposite) > MARGIN)
        return swapped, (foreign[0] | foreign[1]) & ~swapped


class _Side:
    """One side's n-gram counts: in its main language, and in each cluster of another."""

    def __init__(self, texts: Sequence[str]) -> None:
        ngrams = _ngrams(texts)
        labels = _cluster(ngrams)
        words = {it: _words(list(compress(texts, labels == it))) for it in np.unique(labels)}
        # Merge the two clusters that are most alike, until those left are different languages.
        while True:
            largest_first = sorted(words, key=lambda it: -np.count_nonzero(labels == it))
            pairs = combinations(largest_first, 2)
            shares = {(a, b): _foreign_share(words[b], words[a]) for a, b in pairs}
            if min(shares.values(), default=1) > FOREIGN:
                break
            larger, smaller = min(shares, key=shares.__getitem__)
            labels[labels == smaller] = larger
            words[larger] += words.pop(smaller)
        self.words = words[largest_first[0]]
        counts = (labels == np.array(largest_first)[:, None]) @ ngrams
        own_words = [len(_foreign_words(words[it], self.words)) for it in largest_first]
        is_foreign = np.array(own_words) >= FEWEST_WORDS
        self.main, self.foreign = counts[~is_foreign].sum(axis=0), counts[is_foreign]


def _cluster(ngrams: csr_array) -> np.ndarray:
    """Each text's cluster."""
    totals = ngrams.sum(axis=0)
    pooled = (ngrams @ np.log(totals + 1)) / ngrams.sum(axis=1)
    labels, own = _refined(ngrams, np.searchsorted(np.quantile(pooled, QUANTILES), pooled))
    # A cluster may hold a language and a topic. The language gains more from having a cluster.
    gains = own - pooled
    mean_gains = np.bincount(labels, gains) / np.bincount(labels).clip(1)
    return _refined(ngrams, 2 * labels + (gains > mean_gains[labels]))[0]


def _refined(ngrams: csr_array, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Better labels by hard EM, and each text's mean log-probability in its cluster.

    Each half of the texts is labelled by the other half, so that no text votes for itself.
    """
    clusters, best = np.arange(labels.max() + 1), np.zeros(len(labels))
    is_first = np.random.default_rng(0).random(len(labels)) < 0.5
    halves = [(rows, ngrams[rows]) for rows in (is_first, ~is_first)]
    for _ in range(ROUNDS):
        for (known, known_ngrams), (rows, texts) in halves, halves[::-1]:
            members = labels[known] == clusters[:, None]
            scores = texts @ _log_probabilities(members @ known_ngrams)
            scores[:, ~members.any(axis=1)] = -np.inf
            labels[rows], best[rows] = scores.argmax(axis=1), scores.max(axis=1)
    return labels, best / ngrams.sum(axis=1)


def _log_probabilities(counts: Float[np.ndarray, "models buckets"]) -> np.ndarray:
    """Witten-Bell smoothing: a model expects new n-grams as often as it has met new ones."""
    pooled = (counts.sum(axis=0) + 0.1) / (counts.sum() + 0.1 * BUCKETS)
    novelty = np.count_nonzero(counts, axis=1, keepdims=True) + 1
    smoothed = (counts + novelty * pooled) / (counts.sum(axis=1, keepdims=True) + novelty)
    return np.log(smoothed.T, dtype=np.float32, order="C")


def _ngrams(texts: Sequence[str]) -> csr_array:
    """For each text, the counts of its characters and of its character trigrams."""
    padded = [f" {' '.join(_LETTERS.findall(text[:LONGEST].lower()))} " for text in texts]
    codes = np.frombuffer(("".join(padded) + "  ").encode("utf-32-le"), np.uint32)
    trigrams = (codes[:-2] * 65_599 + codes[1:-1]) * 65_599 + codes[2:]
    hashes = np.column_stack([codes[:-2], trigrams]).ravel() * 2_654_435_761  # modulo 2 ** 32
    buckets = (hashes // (2**32 // BUCKETS)).astype(np.int32)
    ends = 2 * np.cumsum([0, *map(len, padded)])
    counts = np.ones(len(buckets), np.float32)
    counts[np.concatenate([ends[1:] - 1, ends[1:] - 3])] = 0  # these trigrams span two texts
    return csr_array((counts, buckets, ends), (len(texts), BUCKETS))


def _words(texts: Sequence[str]) -> Counter[str]:
    return Counter(_WORD.findall(" ".join(text[:LONGEST] for text in texts).lower()))


def _foreign_words(words: Counter[str], other: Counter[str]) -> list[str]:
    """The repeated words of one text that are ten times rarer in the other."""
    scale = other.total() / max(words.total(), 1)
    return [it for it, count in words.items() if count > 1 and other[it] < count * scale / 10]


def _foreign_share(words: Counter[str], other: Counter[str]) -> float:
    repeated = sum(count for count in words.values() if count > 1)
    return sum(words[it] for it in _foreign_words(words, other)) / max(repeated, 1)

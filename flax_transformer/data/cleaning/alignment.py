"""How well two texts translate each other, by a word aligner (IBM Model 1).

Links near the diagonal are likelier, as in fast_align. Both directions share one table of counts,
which grows where they agree.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
from jaxtyping import Float, Int
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from flax_transformer.data.summary import Pair

LONGEST = 100  # tokens of a text that are looked at
LINKS = 200_000  # possible ones, in one batch
PAD, UNKNOWN = 0, 1
ROUNDS = 4
TENSION = 1.5  # how fast a link's prior falls with its distance from the diagonal
UNLINKED = 0.3  # the prior that a token translates nothing on the other side
GAINS = [0, 5]  # the columns of `evidence` that hold each side's whole gain

Tokens = Int[np.ndarray, "pairs length"]
Links = Float[np.ndarray, "pairs source target"]


class Subwords:
    """A small BPE vocabulary for each side, so that rare words share their stems."""

    def __init__(self, sample: Sequence[Pair]) -> None:
        self.tokenizers = [_learn_bpe(texts) for texts in zip(*sample, strict=True)]
        self.sizes = [each.get_vocab_size() for each in self.tokenizers]

    def batches(self, pairs: Sequence[Pair]) -> Iterator[tuple[np.ndarray, Tokens, Tokens]]:
        """Pairs of about equal length: their indices, and their padded sources and targets."""
        sides = []
        for tokenizer, texts in zip(self.tokenizers, zip(*pairs, strict=True), strict=True):
            encodings = tokenizer.encode_batch_fast([text[: 10 * LONGEST] for text in texts])
            sides.append([each.ids[:LONGEST] or [UNKNOWN] for each in encodings])
        lengths = np.max([list(map(len, side)) for side in sides], axis=0)
        order = np.argsort(lengths)
        batch_of = np.cumsum(lengths[order] ** 2) // LINKS
        for indices in np.split(order, np.flatnonzero(np.diff(batch_of)) + 1):
            source, target = (_padded([side[at] for at in indices]) for side in sides)
            yield indices, source, target


class Aligner:
    def __init__(self, batches: Sequence[Sequence[Tokens]], sizes: Sequence[int]) -> None:
        self.frequencies = []  # of each side's tokens
        for side, size in enumerate(sizes):
            tokens = np.concatenate([batch[side].ravel() for batch in batches])
            seen = np.bincount(tokens[tokens != PAD], minlength=size) + 0.5
            self.frequencies.append((seen / seen.sum()).astype(np.float32))

        self._set_counts(np.zeros(sizes, np.float32))
        for _ in range(ROUNDS):  # of EM
            counts = np.zeros(sizes, np.float32)
            for source, target in batches:
                forward, backward = self._links(source, target)
                forward /= forward.sum(axis=1, keepdims=True) + UNLINKED
                backward /= backward.sum(axis=2, keepdims=True) + UNLINKED
                agreed = np.sqrt(forward * backward)
                np.add.at(counts.ravel(), self._cells(source, target).ravel(), agreed.ravel())
            self._set_counts(counts)

    def evidence(self, source: Tokens, target: Tokens) -> Float[np.ndarray, "pairs features"]:
        """For each side, how much likelier its tokens are given the other side than by chance."""
        forward, backward = self._links(source, target)
        sides = (source, backward.sum(axis=2)), (target, forward.sum(axis=1))
        features = []
        for (tokens, linked), totals in zip(sides, self.totals, strict=True):
            is_token = tokens != PAD
            length = is_token.sum(axis=1)
            gains = np.log(UNLINKED + (1 - UNLINKED) * linked) * is_token
            is_late = np.arange(tokens.shape[1]) >= length[:, None] // 2
            features += [
                gains.sum(axis=1) / np.sqrt(length),
                (gains * is_late).sum(axis=1) / np.sqrt(length),  # low if the other is cut short
                gains.clip(max=0).sum(axis=1) / length,  # what is left unexplained
                (np.log1p(totals[tokens]) * is_token).sum(axis=1) / length,  # how well known it is
                np.log(length),
            ]
        return np.column_stack(features)

    def _set_counts(self, counts: Float[np.ndarray, "source_tokens target_tokens"]) -> None:
        self.counts, self.totals = counts, (counts.sum(axis=1), counts.sum(axis=0))

    def _cells(self, source: Tokens, target: Tokens) -> np.ndarray:
        return source[:, :, None] * self.counts.shape[1] + target[:, None, :]

    def _links(self, source: Tokens, target: Tokens) -> tuple[Links, Links]:
        """Each link's prior times p(t | s) / p(t); and the same from the target to the source."""
        counts = self.counts.take(self._cells(source, target))
        s, t = source[:, :, None], target[:, None, :]
        distance = np.abs(_positions(source)[:, :, None] - _positions(target)[:, None, :])
        prior = np.exp(-TENSION * distance) * ((s != PAD) & (t != PAD))
        # Adding 1 makes a token that was never seen say nothing for or against the pair.
        forward = (counts / self.frequencies[1][t] + 1) / (self.totals[0][s] + 1)
        backward = (counts / self.frequencies[0][s] + 1) / (self.totals[1][t] + 1)
        forward *= prior / (prior.sum(axis=1, keepdims=True) + 1e-9)
        backward *= prior / (prior.sum(axis=2, keepdims=True) + 1e-9)
        return forward, backward


def _learn_bpe(texts: Sequence[str]) -> Tokenizer:
    """Its size grows as the root of the text's, so that most tokens are seen often enough."""
    size = int(np.clip(2.5 * len("".join(texts).encode()) ** 0.5, 100, 6000))
    tokenizer = Tokenizer(models.BPE(unk_token="<UNK>"))
    steps = [normalizers.NFKC(), normalizers.Lowercase(), normalizers.Prepend(" ")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r" ?\w+|\S"), "removed", invert=True)
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<PAD>", "<UNK>"],
        initial_alphabet=(alphabet := _alphabet(texts)),
        limit_alphabet=len(alphabet),
        min_frequency=3,
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.encode_special_tokens = True
    return tokenizer


def _alphabet(texts: Sequence[str]) -> list[str]:
    """The commonest characters. The trainer would break ties among them differently each time."""
    characters = Counter(unicodedata.normalize("NFKC", " ".join(texts)).lower())
    return [character for character, _ in characters.most_common(4000)]


def _positions(tokens: Tokens) -> Float[np.ndarray, "pairs length"]:
    """How far through its text each token is, from 0 to 1."""
    lengths = np.count_nonzero(tokens, axis=1, keepdims=True)
    return ((np.arange(tokens.shape[1]) + 0.5) / lengths).astype(np.float32)


def _padded(rows: Sequence[Sequence[int]]) -> Tokens:
    lengths = np.array(list(map(len, rows)))
    tokens = np.full((len(rows), lengths.max()), PAD, np.int32)
    tokens[np.arange(lengths.max()) < lengths[:, None]] = list(chain.from_iterable(rows))
    return tokens

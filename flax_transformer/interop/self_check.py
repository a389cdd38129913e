"""Check that another library's copy of a model computes what ours does, on sample sentences."""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import jax
import numpy as np

from flax_transformer.config import BANNED_LOGIT
from flax_transformer.devices.memory import spare_memory
from flax_transformer.model import Transformer
from flax_transformer.runs import SavedModel

SENTENCES = (
    "Good morning.",
    "The teacher bought three red books at the market yesterday.",
    "Wie spät ist es? It's 10:45, isn't it?",
    "今天天气很好，我们去公园吧。",
)
LONGEST = 48  # tokens on either side; a wrong weight shows long before that
TOLERANCE = 1e-4  # as a share of the largest logit

Ids = list[int]


class Copy(NamedTuple):
    """What the other library lets us see of its copy. Each function takes one sentence."""

    library: str
    logits: Callable[[Ids, Ids], np.ndarray] | None = None  # of the source and decoder input
    log_probs: Callable[[Ids, Ids], np.ndarray] | None = None  # of the source and labels
    greedy: Callable[[Ids, int], Ids] | None = None  # of the source and a limit on the length
    encode: Callable[[str], Ids] | None = None
    decode: Callable[[Ids], str] | None = None
    tolerance: float = TOLERANCE


class Verdict(NamedTuple):
    ok: bool
    lines: list[str]


def self_check(saved: SavedModel, copy: Copy) -> Verdict:
    """Compare the two on the copy's translation of each text, and on each as its own target."""
    config, tokenizer = saved.config, saved.tokenizer
    longest = min(LONGEST, config.max_length)
    limit = min(LONGEST, saved.search.greedy_limit(config))
    sources, labels = (
        [ids[:-1][: longest - 1] + ids[-1:] for ids in tokenizer.encode(SENTENCES, target)]
        for target in (False, True)
    )
    outputs = [copy.greedy(ids, limit) for ids in sources] if copy.greedy else []
    pairs = [*zip(sources, outputs, strict=False), *zip(sources, labels, strict=True)]
    if any(max(ids, default=0) >= config.num_outputs for _, ids in pairs):
        return Verdict(False, [f"{copy.library} wrote a token that only sources may hold"])
    with spare_memory():  # the other library is about to load the weights too
        ours = _our_logits(saved, pairs, longest)

    gaps = [_gap(saved, copy, *pair, logits) for pair, logits in zip(pairs, ours, strict=True)]
    gap, largest = float(np.max(gaps)), float(np.abs(np.concatenate(ours)).max())
    same = {}
    if copy.greedy:
        same["greedy tokens"] = [
            _is_our_greedy(saved, ids, limit, logits, tie=TOLERANCE * largest)
            for ids, logits in zip(outputs, ours, strict=False)
        ]
    if copy.decode:
        known = [[id for id in ids if id < tokenizer.vocab_size] for ids in outputs]
        same["text"] = [_words(copy.decode(ids)) == _words(tokenizer.decode(ids)) for ids in known]
    if copy.encode:
        texts = map(tokenizer.task.prompted, SENTENCES)
        same["source tokens"] = [[copy.encode(text)] == tokenizer.encode([text]) for text in texts]

    lines = [
        f"checked against {copy.library} on {len(SENTENCES)} sentences",
        f"largest difference in {'logits' if copy.logits else 'log-probabilities'}: {gap:.1e}, "
        f"or {gap / (largest or 1):.1e} of the largest logit (at most {copy.tolerance:.0e})",
        *(f"same {what}: {sum(each)} of {len(each)}" for what, each in same.items()),
    ]
    if copy.tolerance > TOLERANCE:  # quantized weights may well choose another token
        del same["greedy tokens"]
    return Verdict(gap <= copy.tolerance * largest and all(map(all, same.values())), lines)


def _words(text: str) -> list[str]:
    """Other libraries write U+FFFD for an unfinished character, and we write nothing."""
    return text.replace("\ufffd", "").split()


def _our_logits(saved: SavedModel, pairs: list[tuple[Ids, Ids]], length: int) -> list[np.ndarray]:
    config = saved.config
    src, tgt = np.full((2, len(pairs), length), config.pad_id, np.int32)
    for row, (source, labels) in enumerate(pairs):
        src[row, : len(source)] = source
        tgt[row, : len(labels)] = [config.start_id, *labels[:-1]]
    with jax.default_matmul_precision("highest"):
        logits = np.asarray(_forward(Transformer(config), {"params": saved.params}, src, tgt))
    return [logits[row, : len(ids), : config.num_outputs] for row, (_, ids) in enumerate(pairs)]


_forward = jax.jit(Transformer.apply, static_argnums=0)


def _gap(saved: SavedModel, copy: Copy, source: Ids, labels: Ids, logits: np.ndarray) -> float:
    if copy.logits:
        theirs = copy.logits(source, [saved.config.start_id, *labels[:-1]])
        writable, banned = np.split(theirs, [saved.config.num_outputs], axis=1)
        return np.inf if (banned > BANNED_LOGIT / 2).any() else np.abs(writable - logits).max()
    assert copy.log_probs
    allowed = _without_banned(saved, logits)
    theirs = copy.log_probs(source, labels)  # one short if the labels were cut before their end
    ours = allowed[np.arange(len(labels)), labels] - np.logaddexp.reduce(allowed, axis=-1)
    ours = ours[: len(theirs)]
    return np.abs(theirs - ours).max(where=~np.isneginf(ours), initial=0)


def _is_our_greedy(
    saved: SavedModel, output: Ids, limit: int, logits: np.ndarray, tie: float
) -> bool:
    """Whether each token is the one that we would write next, or within `tie` of it."""
    allowed = _without_banned(saved, logits)
    if n := saved.search.no_repeat_ngram:
        for earlier, later in combinations(range(n - 1, len(output)), 2):
            if output[earlier - n + 1 : earlier] == output[later - n + 1 : later]:
                allowed[later, output[earlier]] = -np.inf
    is_best = allowed[np.arange(len(output)), output] >= allowed.max(-1) - tie
    if saved.search.forced_first_id is not None:
        is_best[0] = output[0] == saved.search.forced_first_id
    end = output.index(saved.config.eos_id) + 1 if saved.config.eos_id in output else limit
    return bool(is_best.all()) and len(output) == end


def _without_banned(saved: SavedModel, logits: np.ndarray) -> np.ndarray:
    allowed = logits.astype(np.float64)
    allowed[:, saved.search.banned_ids(saved.config)] = -np.inf
    return allowed

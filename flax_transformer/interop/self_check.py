"""Check that another library's copy of a model computes what ours does, on sample sentences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import jax
import numpy as np

from flax_transformer.config import BANNED_LOGIT, ModelConfig
from flax_transformer.data.tokenizing.tokenizer import written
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
BROKEN = "\ufffd"  # other libraries write this for an unfinished character, and we write nothing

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
    suppressed: Sequence[int] = ()  # tokens that its search bans, whatever their logits


@dataclass(frozen=True)
class Verdict:
    ok: bool
    lines: list[str]


def self_check(saved: SavedModel, copy: Copy) -> Verdict:
    """Compare the two on each text as its own target, and on the copy's translation of it."""
    config, tokenizer, texts = saved.config, saved.tokenizer, SENTENCES
    longest = min(LONGEST, config.max_length)
    encoded = tokenizer.encode(texts)
    sources = [_shortened(ids, longest) for ids in encoded]
    limit = min(LONGEST, saved.search.greedy_limit(config))
    outputs = [copy.greedy(ids, limit) for ids in sources] if copy.greedy else []
    labels = [_shortened(ids, longest) for ids in tokenizer.encode(texts, target=True)]
    pairs = [*zip(sources, outputs, strict=False), *zip(sources, labels, strict=True)]
    if any(max(ids, default=0) >= config.num_outputs for _, ids in pairs):
        return Verdict(False, [f"{copy.library} wrote a token that only sources may hold"])
    with spare_memory():  # the other library is about to load the weights too
        ours = _our_logits(saved, pairs)

    gaps = [_gap(saved, copy, *pair, logits) for pair, logits in zip(pairs, ours, strict=True)]
    difference = float(np.max(gaps))
    magnitude = float(np.abs(np.concatenate(ours)).max())
    ok = difference <= copy.tolerance * magnitude
    lines = [
        f"checked against {copy.library} on {len(texts)} sentences",
        f"largest difference in {'logits' if copy.logits else 'log-probabilities'}: "
        f"{difference:.1e}, or {difference / (magnitude or 1):.1e} of the largest logit "
        f"(at most {copy.tolerance:.0e})",
    ]
    if copy.greedy:
        same = sum(
            _is_our_greedy(saved, output, limit, logits, tie=TOLERANCE * magnitude)
            for output, logits in zip(outputs, ours, strict=False)
        )
        # Quantized weights may well choose another token.
        ok &= same == len(texts) or copy.tolerance > TOLERANCE
        lines.append(f"same greedy tokens: {same} of {len(texts)}")
    if copy.decode:
        copied = [copy.decode([it for it in ids if it < tokenizer.vocab_size]) for ids in outputs]
        same = sum(
            text.replace(BROKEN, "").split() == written(tokenizer, ids).replace(BROKEN, "").split()
            for text, ids in zip(copied, outputs, strict=True)
        )
        ok &= same == len(texts)
        lines.append(f"same text: {same} of {len(texts)}")
    if copy.encode:
        same = sum(
            copy.encode(tokenizer.task.prompted(text)) == ids
            for text, ids in zip(texts, encoded, strict=True)
        )
        ok &= same == len(texts)
        lines.append(f"same source tokens: {same} of {len(texts)}")
    return Verdict(ok, lines)


def _shortened(ids: Ids, longest: int) -> Ids:
    return ids[:-1][: longest - 1] + ids[-1:]


def _decoder_input(config: ModelConfig, labels: Ids) -> Ids:
    return [config.start_id, *labels[:-1]]


def _our_logits(saved: SavedModel, pairs: list[tuple[Ids, Ids]]) -> list[np.ndarray]:
    config = saved.config
    src, tgt = np.full((2, len(pairs), min(LONGEST, config.max_length)), config.pad_id, np.int32)
    for row, (source, labels) in enumerate(pairs):
        src[row, : len(source)] = source
        tgt[row, : len(labels)] = _decoder_input(config, labels)
    with jax.default_matmul_precision("highest"):
        logits = np.asarray(_forward(Transformer(config), saved.params, src, tgt))
    return [
        row[: len(labels), : config.num_outputs]
        for row, (_, labels) in zip(logits, pairs, strict=True)
    ]


_forward = jax.jit(
    lambda model, params, *ids: model.apply({"params": params}, *ids), static_argnums=0
)


def _gap(saved: SavedModel, copy: Copy, source: Ids, labels: Ids, logits: np.ndarray) -> float:
    config = saved.config
    if copy.logits:
        theirs = copy.logits(source, _decoder_input(config, labels))
        theirs[:, [it for it in copy.suppressed if it >= config.num_outputs]] = BANNED_LOGIT
        unbanned = theirs[:, config.num_outputs :] > BANNED_LOGIT / 2
        return np.inf if unbanned.any() else np.abs(theirs[:, : config.num_outputs] - logits).max()
    assert copy.log_probs
    allowed = _without_banned(saved, logits)
    ours = allowed[np.arange(len(labels)), labels] - np.logaddexp.reduce(allowed, axis=-1)
    theirs = copy.log_probs(source, labels)  # one short if the labels were cut before their end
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

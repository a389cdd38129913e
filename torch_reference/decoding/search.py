"""Greedy and beam search, with no cache: each step runs the decoder over all that is written.

Row i writes at most `limits[i]` tokens. A hypothesis scores its summed log-probability divided by
length ** length_penalty; its length counts the end token. Put the model in eval mode first.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.transformer import Source, Transformer


class Hypothesis(NamedTuple):
    ids: list[int]
    score: float


@torch.no_grad()
def greedy_search(
    model: Transformer,
    src: Source,
    limits: Sequence[int] | None = None,
    length_penalty: float = 1.0,
) -> list[Hypothesis]:
    """Take the likeliest token until it is the end token. At its limit a row is simply cut."""
    limits = [model.search.greedy_limit(model.config)] * len(src) if limits is None else limits
    memory, real_src = model.encode(src), model.real_tokens(src)
    written = src.new_empty(len(src), 0)
    sums = torch.zeros(len(src), dtype=memory.dtype, device=src.device)
    ended: dict[int, Hypothesis] = {}
    while len(ended) < len(src):
        log_probs, best = next_log_probs(model, memory, real_src, written).max(-1)
        written, sums = torch.cat([written, best[:, None]], 1), sums + log_probs
        length = written.shape[1]
        for row, token in enumerate(best.tolist()):
            if row not in ended and (token == model.config.eos_id or length >= limits[row]):
                score = sums[row].item() / length**length_penalty
                ended[row] = Hypothesis(written[row].tolist(), score)
    return [ended[row] for row in range(len(src))]


@torch.no_grad()
def beam_search(
    model: Transformer,
    src: Source,
    limits: Sequence[int] | None = None,
    beam: int = 4,
    n_best: int = 1,
    length_penalty: float | None = None,
) -> list[list[Hypothesis]]:
    """For each row, the `n_best` hypotheses that end within its limit, best first.

    At each step, every live hypothesis followed by the end token competes with the finished ones,
    and the `beam` likeliest other continuations stay alive. The search stops when no live one can
    win, or when `beam` endings have been among the likeliest and the best live one lags.
    The `length_penalty` is by default the model's own.
    """
    if length_penalty is None:
        length_penalty = model.search.length_penalty
    if limits is None:
        lengths = model.real_tokens(src).sum(1).tolist()
        limits = [model.search.output_limit(model.config, length) for length in lengths]
    return [
        _search_one(model, row[None], limit, beam, n_best, length_penalty)
        for row, limit in zip(src, limits, strict=True)
    ]


def _search_one(
    model: Transformer, src: Source, limit: int, beam: int, n_best: int, length_penalty: float
) -> list[Hypothesis]:
    eos_id = model.config.eos_id
    memory, real_src = model.encode(src), model.real_tokens(src)
    alive, alive_sums = src.new_empty(1, 0), memory.new_zeros(1)
    finished: list[Hypothesis] = []
    endings = 0
    for length in range(1, limit + 1):
        copies = memory.expand(len(alive), -1, -1), real_src.expand(len(alive), -1)
        sums = alive_sums[:, None] + next_log_probs(model, *copies, alive)

        ended = sums[:, eos_id].tolist()
        for ids, total in zip(alive.tolist(), ended, strict=True):
            if total > -math.inf:
                finished.append(Hypothesis([*ids, eos_id], total / length**length_penalty))
        finished = sorted(finished, key=lambda each: -each.score)[:n_best]

        sums[:, eos_id] = -math.inf
        alive_sums, chosen = sums.flatten().topk(min(beam, sums.numel()))
        parents, last = chosen // sums.shape[1], chosen % sums.shape[1]
        alive = torch.cat([alive[parents], last[:, None]], 1)

        # A sum can only fall, and is divided by the limit at most, so `hopeless` is exact.
        endings += sum(total > alive_sums[-1].item() for total in ended)
        to_beat = finished[-1].score if len(finished) == n_best else -math.inf
        best = finished[0].score if finished else -math.inf
        hopeless = alive_sums[0].item() / limit**length_penalty <= to_beat
        lagging = alive_sums[0].item() / length**length_penalty <= best
        if hopeless or (lagging and endings >= beam):
            break
    return finished


def next_log_probs(
    model: Transformer,
    memory: Tensor,  # [batch, source, embed]
    real_src: Tensor,  # [batch, source]
    written: Tensor,  # [batch, length]
) -> Tensor:  # [batch, vocab]
    """The model's log-probabilities, with −inf for the tokens that may not come next."""
    config, search = model.config, model.search
    tgt = torch.cat([written.new_full((len(written), 1), config.start_id), written], 1)
    x = model.decode(memory, real_src, tgt, torch.ones_like(tgt, dtype=torch.bool))
    log_probs = model.logits(x[:, -1])[:, : config.num_outputs].log_softmax(-1)
    log_probs[:, search.banned_ids(config)] = -math.inf
    if (n := search.no_repeat_ngram) and written.shape[1] >= n:
        for row, ngrams in enumerate(written.unfold(1, n, 1)):
            begun_again = (ngrams[:, :-1] == ngrams[-1, 1:]).all(1)
            log_probs[row, ngrams[begun_again, -1]] = -math.inf
    if search.forced_first_id is not None and written.shape[1] == 0:
        ids = torch.arange(log_probs.shape[1], device=written.device)
        log_probs[:, ids != search.forced_first_id] = -math.inf
    return log_probs.log_softmax(-1) if search.renormalize else log_probs

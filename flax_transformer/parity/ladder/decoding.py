"""Rung 6: the cached searches of Flax write what the twin's uncached ones write."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import jax
import torch

from flax_transformer.decoding.batching import SearchConfig, search_all
from flax_transformer.parity.ladder.precision import computing_in, torch_device
from flax_transformer.parity.ladder.subject import SAMPLE, Subject
from flax_transformer.parity.ladder.tolerances import EXACT, TOLERANCES, measure
from flax_transformer.parity.report import Check
from torch_reference.decoding import search as twin_search
from torch_reference.model import Transformer as Twin
from torch_reference.training.batches import pad

GREEDY = SearchConfig(beam=1, batch_size=SAMPLE)
BEAM = SearchConfig(beam=3, n_best=2, length_penalty=0.6, batch_size=SAMPLE)


def check_decoding(subject: Subject, precision: str) -> list[Check]:
    """Greedy search, and in float64 beam search too, whose pruning has too many near ties else."""
    sources = [source for source, _ in subject.pairs[:SAMPLE]]
    src = pad(sources, subject.config.pad_id, torch_device())
    checks = []
    with computing_in(precision):
        model, params = subject.flax(precision)
        params, twin = jax.device_put(params), subject.twin(precision)
        in_flax = search_all(model, params, sources, GREEDY)
        for row, theirs in enumerate(twin_search.greedy_search(twin, src)):
            place, ours = f"greedy search, sentence {row + 1}", in_flax[row]
            if precision == "float64":
                checks += _same_hypotheses(place, ours, [theirs])
            else:
                checks.append(same_but_for_a_tie(place, twin, src[row], ours[0].ids, theirs.ids))
        if precision == "float64":
            in_flax = search_all(model, params, sources, BEAM)
            in_torch = twin_search.beam_search(
                twin, src, None, BEAM.beam, BEAM.n_best, BEAM.length_penalty
            )
            for row, both in enumerate(zip(in_flax, in_torch, strict=True)):
                checks += _same_hypotheses(f"beam search, sentence {row + 1}", *both)
    return checks


def same_but_for_a_tie(
    place: str, twin: Twin, source: torch.Tensor, ours: list[int], theirs: list[int]
) -> Check:
    """In float32 the two may part, but only where the twin scores both tokens alike."""
    what, tolerance = "tokens, float32", TOLERANCES["value", "float32"]
    if ours == theirs:
        return Check(place, 0.0, tolerance, what)
    at = next(i for i, (one, other) in enumerate(zip_longest(ours, theirs)) if one != other)
    gap = math.inf
    if at < min(len(ours), len(theirs)):
        tgt = source.new_tensor([[twin.config.start_id, *theirs[:at]]])
        with torch.no_grad():
            logits = twin(source[None], tgt)[0, -1]
        gap = ((logits[theirs[at]] - logits[ours[at]]).abs() / logits.abs().max()).item()
    return Check(place, gap, tolerance, what, detail=_both_wrote(ours, theirs))


def _same_hypotheses(place: str, ours: Sequence[Any], theirs: Sequence[Any]) -> list[Check]:
    ids = [[each.ids for each in side] for side in (ours, theirs)]
    if ids[0] != ids[1]:
        return [Check(place, math.inf, EXACT, "tokens, float64", detail=_both_wrote(*ids))]
    scores = [[each.score for each in side] for side in (ours, theirs)]
    return [
        Check(place, 0.0, EXACT, "tokens, float64"),
        measure(place, "score, float64", scores[0], scores[1], TOLERANCES["value", "float64"]),
    ]


def _both_wrote(ours: list, theirs: list) -> str:
    return f"Flax wrote {ours}, and PyTorch {theirs}."

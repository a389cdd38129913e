"""The cached searches of Flax write what the twin's uncached ones write."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch

from flax_transformer.decoding.bans import Bans
from flax_transformer.fast.attention import KEYS_PER_QUERY
from flax_transformer.fast.model import FastPaths, transposed_weights
from flax_transformer.fast.search.buckets import search_all
from flax_transformer.fast.search.continuous import (
    Query,
    SearchShape,
    admit_and_search,
    search_continuously,
)
from flax_transformer.parity.compiling import quick_jit
from flax_transformer.parity.report import Check, Report
from flax_transformer.parity.twin.subject import SAMPLE, Subject, computing_in
from flax_transformer.parity.twin.tolerances import EXACT, TOLERANCES, measure, worst_of_each
from torch_reference.decoding import search as twin_search
from torch_reference.model import Transformer as Twin

BEAM, N_BEST, LENGTH_PENALTY = 3, 2, 0.6
LONGEST = 48  # tokens; with no cache, the twin's cost grows with their square


def check_decoding(subject: Subject) -> Report:
    """In float64 both searches give the same tokens, with the same scores."""
    _, twin_batch = subject.batches(subject.sample)
    sources = [source for source, _ in subject.pairs[:SAMPLE]]
    limits = [subject.search.output_limit(subject.config, len(source)) for source in sources]
    room = max(*limits, KEYS_PER_QUERY)  # enough for the path that a beam's long cache takes

    def in_flax(beam: int, n_best: int, penalty: float) -> list[Any]:
        # Each sentence goes in twice, so that rows are handed over while others search on.
        shape = SearchShape(
            SAMPLE, max(map(len, sources)), room, beam, n_best, None, Bans.of(subject.search)
        )
        model, params = replace(subject, fast=FastPaths()).flax("float64")
        if beam > 1:  # so that both forms of the products are held to float64
            params = quick_jit(transposed_weights, 0)(model, params)
            model = model.clone(fast=FastPaths(transposed=True))
        search = quick_jit(admit_and_search, 0, 1)
        queries = 2 * list(map(Query, sources, limits))
        return search_continuously(model, params, queries, shape, penalty, search)

    with computing_in("float64"):
        greedy, beam = in_flax(1, 1, 1.0), in_flax(BEAM, N_BEST, LENGTH_PENALTY)
        twin, src = subject.twin("float64"), twin_batch.src
        twin_greedy = [[each] for each in twin_search.greedy_search(twin, src, limits)]
        twin_beam = twin_search.beam_search(twin, src, None, BEAM, N_BEST, LENGTH_PENALTY)
    checks = []
    for name, found, in_torch in ("greedy", greedy, twin_greedy), ("beam", beam, twin_beam):
        for index, ours in enumerate(found):
            row = index % len(sources)
            checks += _same_hypotheses(f"{name} search, sentence {row + 1}", ours, in_torch[row])
    return Report(worst_of_each(checks))


def check_translating(subject: Subject) -> Report:
    """Greedy search in float32, sorted, padded and compiled as `translate` has it."""
    longest = min(subject.search.greedy_limit(subject.config), LONGEST)
    subject = replace(subject, search=replace(subject.search, longest_output=longest, beam=1))
    sources = [source for source, _ in subject.pairs[:SAMPLE]]
    src = subject.batches(subject.sample)[1].src
    with computing_in("float32"):
        in_flax = search_all(*subject.flax("float32"), sources, subject.search)
        twin = subject.twin("float32")
        both = zip(src, in_flax, twin_search.greedy_search(twin, src), strict=True)
        checks = [
            same_but_for_a_tie(f"greedy search, sentence {n}", twin, source, ours.ids, theirs.ids)
            for n, (source, (ours,), theirs) in enumerate(both, 1)
        ]
    return Report(checks)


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
            logits = twin(source[None], tgt)[0, -1, : twin.config.num_outputs]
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

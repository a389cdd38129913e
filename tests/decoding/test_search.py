import functools
import itertools

import jax
import numpy as np
import pytest

import flax_transformer as ft
from flax_transformer.config import T5_FORM, SearchConfig
from flax_transformer.decoding.search import beam_search, greedy_search
from flax_transformer.fast.model import FastTransformer
from flax_transformer.fast.search.buckets import search_all
from flax_transformer.fast.search.continuous import (
    Query,
    SearchShape,
    admit_and_search,
    search_continuously,
)

SMALL = {"embed_dim": 12, "num_layers": 2, "num_heads": 3}
SHALLOW = SMALL | {"num_layers": 1}  # which compiles sooner
SRC = np.array([[3, 4, 5, 4, 2], [5, 3, 2, 1, 1], [4, 2, 1, 1, 1]])
PAD, EOS = 1, 2
SOURCES = [row[row != PAD].tolist() for row in SRC]


def fast(model):
    return FastTransformer(model.config)


@functools.partial(jax.jit, static_argnums=0)
def uncached_log_probs(model, params, src, outputs):
    """For each place in `outputs`, from one ordinary pass over the whole of them."""
    tgt = jax.numpy.pad(outputs[:, :-1], [(0, 0), (1, 0)], constant_values=model.config.start_id)
    return jax.nn.log_softmax(model.apply({"params": params}, src, tgt))


@pytest.mark.parametrize(
    "settings",
    [{"pre_norm": False, "positions": "learned"}, pytest.param({}, marks=pytest.mark.slow)],
)
def test_cached_greedy_equals_uncached(random_params, settings):
    model = ft.create_model(30, 30, tie_embeddings=False, **SMALL | settings)
    params, limits = random_params(model, seed=2), [9, 4, 7]
    found = [
        best
        for (best,) in search_continuously(
            fast(model), params, list(map(Query, SOURCES, limits)), SearchShape(2, 5, 9)
        )
    ]
    tokens = np.array([best.ids + [PAD] * (9 - len(best.ids)) for best in found])
    log_probs = np.array(uncached_log_probs(model, params, SRC, tokens))
    log_probs[..., :EOS] = -np.inf
    assert np.count_nonzero(tokens != PAD) > 9
    for row, (ids, score) in enumerate(found):
        assert len(ids) == limits[row] or ids[-1] == EOS
        assert ids == log_probs[row, : len(ids)].argmax(-1).tolist()
        assert score == pytest.approx(log_probs[row, : len(ids)].max(-1).mean(), abs=1e-5)


@pytest.mark.parametrize("penalty", [0.0, 0.6, 1.0])
def test_a_beam_as_wide_as_the_search_equals_brute_force(random_params, penalty):
    model = ft.create_model(6, 6, **SMALL)
    params, limits = random_params(model, seed=1), [4, 3, 4]
    found = search_continuously(
        fast(model), params, list(map(Query, SOURCES, limits)), SearchShape(2, 5, 4, 27, 5), penalty
    )

    endings = [[*words, EOS] for n in range(4) for words in itertools.product((3, 4, 5), repeat=n)]
    outputs = np.array([each + [PAD] * (4 - len(each)) for each in endings])
    lengths = (outputs != PAD).sum(1)
    for row, limit in enumerate(limits):
        log_probs = np.array(uncached_log_probs(model, params, SRC[[row] * len(outputs)], outputs))
        chosen = np.take_along_axis(log_probs, outputs[..., None], -1)[..., 0]
        scores = (chosen * (outputs != PAD)).sum(1) / lengths**penalty
        best = np.argsort(-np.where(lengths <= limit, scores, -np.inf))[:5]
        assert [each.ids for each in found[row]] == [endings[i] for i in best]
        np.testing.assert_allclose([each.score for each in found[row]], scores[best], atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "search"),
    [
        (T5_FORM, SearchConfig(beam=1, no_repeat_ngram=2)),
        (T5_FORM | {"output_vocab_size": 7}, SearchConfig(beam=3, n_best=2, length_penalty=1.5)),
        (
            {"positions": "rotary", "start_id": 2},
            SearchConfig(beam=3, n_best=3, forced_first_id=0, no_repeat_ngram=3, renormalize=True),
        ),
    ],
)
def test_the_fast_search_finds_what_the_plain_one_finds(random_params, settings, search):
    model = ft.create_model(9, 9, max_length=12, **SHALLOW | settings)
    params, sources = random_params(model, seed=2), [[3, 4, 5, 2], [6, 6, 3, 2]]
    for source, found in zip(sources, search_all(model, params, sources, search), strict=True):
        arguments = model, params, source, search
        wanted = beam_search(*arguments) if search.beam > 1 else [greedy_search(*arguments)]
        assert [each.ids for each in found] == [each.ids for each in wanted]
        assert [each.score for each in found] == pytest.approx([it.score for it in wanted], 1e-4)
        assert len(found) == search.n_best and len(found[0].ids) > 2
        assert search.forced_first_id in (None, found[0].ids[0])


@pytest.mark.parametrize("beam", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_sharing_rows_and_moving_to_a_wider_bucket_changes_no_result(random_params, beam):
    model = ft.create_model(30, 30, tie_embeddings=False, max_length=32, **SMALL)
    params, rng = random_params(model, seed=2), np.random.default_rng(0)
    lengths = [*rng.integers(0, 16, 40), 20, 31]
    sources = [[*rng.integers(3, 30, length).tolist(), EOS] for length in lengths]
    together = search_all(model, params, sources, SearchConfig(beam=beam, batch_size=8))
    alone = [search_all(model, params, [ids], SearchConfig(beam=beam), 32)[0] for ids in sources]
    assert [best.ids for (best,) in together] == [best.ids for (best,) in alone]
    assert any(len(best.ids) > 24 for (best,) in together[:40]), "none outgrew the narrow bucket"


@pytest.mark.parametrize("beam", [3, pytest.param(1, marks=pytest.mark.slow)])
def test_each_source_keeps_its_own_bans_with_no_new_compile(random_params, beam):
    model = ft.create_model(30, 30, max_length=16, **SHALLOW)
    params, search = random_params(model, seed=2), SearchConfig(beam=beam)

    def written(banned):
        return [best.ids for (best,) in search_all(model, params, SOURCES, search, banned=banned)]

    free, compiled = written(()), admit_and_search._cache_size()
    first, second = (max(ids, key=ids.count) for ids in free[:2])
    limited = written([{first}, {second, 29}, set()])
    assert first not in limited[0] and second not in limited[1]
    assert limited[2] == free[2]
    assert admit_and_search._cache_size() == compiled

import functools
import itertools

import jax
import numpy as np
import pytest

import flax_transformer as ft
from flax_transformer.decoding.search import beam_search, greedy_search

SMALL = {"embed_dim": 12, "num_layers": 2, "num_heads": 3}
SRC = np.array([[3, 4, 5, 4, 2], [5, 3, 2, 1, 1], [4, 2, 1, 1, 1]])
PAD, EOS = 1, 2


@functools.partial(jax.jit, static_argnums=0)
def uncached_log_probs(model, params, src, outputs):
    """For each place in `outputs`, from one ordinary pass over the whole of them."""
    tgt = jax.numpy.pad(outputs[:, :-1], [(0, 0), (1, 0)], constant_values=model.config.start_id)
    return jax.nn.log_softmax(model.apply({"params": params}, src, tgt))


@pytest.mark.parametrize("settings", [{}, {"pre_norm": False, "positions": "learned"}])
def test_cached_greedy_equals_uncached(random_params, settings):
    model = ft.create_model(30, 30, tie_embeddings=False, **SMALL | settings)
    params, limits = random_params(model, seed=2), np.array([9, 4, 7])
    found = jax.device_get(greedy_search(model, params, SRC, limits, 9))
    tokens = found.tokens[:, 0]
    log_probs = np.array(uncached_log_probs(model, params, SRC, tokens))
    log_probs[..., :EOS] = -np.inf
    assert np.count_nonzero(tokens != PAD) > 9
    for row, limit in enumerate(limits):
        length = np.count_nonzero(tokens[row] != PAD)
        assert length == limit or tokens[row, length - 1] == EOS
        assert tokens[row, :length].tolist() == log_probs[row, :length].argmax(-1).tolist()
        expected = log_probs[row, :length].max(-1).mean()
        assert found.scores[row, 0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("penalty", [0.0, 0.6, 1.0])
def test_a_beam_as_wide_as_the_search_equals_brute_force(random_params, penalty):
    model = ft.create_model(6, 6, **SMALL)
    params, limits = random_params(model, seed=1), np.array([4, 3, 4])
    found = jax.device_get(beam_search(model, params, SRC, limits, 4, 27, 5, penalty))

    endings = [[*words, EOS] for n in range(4) for words in itertools.product((3, 4, 5), repeat=n)]
    outputs = np.array([each + [PAD] * (4 - len(each)) for each in endings])
    lengths = (outputs != PAD).sum(1)
    for row, limit in enumerate(limits):
        log_probs = np.array(uncached_log_probs(model, params, SRC[[row] * len(outputs)], outputs))
        chosen = np.take_along_axis(log_probs, outputs[..., None], -1)[..., 0]
        scores = (chosen * (outputs != PAD)).sum(1) / lengths**penalty
        best = np.argsort(-np.where(lengths <= limit, scores, -np.inf))[:5]
        assert found.tokens[row].tolist() == outputs[best].tolist()
        np.testing.assert_allclose(found.scores[row], scores[best], atol=1e-5)


def test_a_forced_first_token_comes_first(random_params):
    model = ft.create_model(9, 9, start_id=2, forced_first_id=0, **SMALL)
    found = beam_search(model, random_params(model), SRC, np.array([5, 5, 5]), 5, 3, 3)
    assert not np.array(found.tokens)[:, :, 0].any()

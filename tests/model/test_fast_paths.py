"""Each fast form gives what the textbook line gives. parity_tests holds the fused attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax_transformer.model.bf16 import bf16_product

from flax_transformer.model.fast_paths import bernoulli, swapped_scores, unrounded_logits

draw = np.random.default_rng(0).standard_normal


def test_swapped_scores_give_the_usual_scores_and_gradients():
    queries, keys = (draw((2, 3, count, 8), np.float32) for count in (2, 64))
    scores, backward = jax.vjp(swapped_scores, queries, keys)
    np.testing.assert_allclose(scores, queries @ keys.swapaxes(2, 3), atol=1e-5)
    above = draw(scores.shape, np.float32)
    wanted = above @ keys, above.swapaxes(2, 3) @ queries
    for found, expected in zip(backward(above), wanted, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_hashed_draws_have_their_chance_and_no_pattern():
    flip = jax.jit(lambda seed: bernoulli(jax.random.key(seed), 0.3, (512, 512)))
    first, second = np.array(flip(0)), np.array(flip(1))
    assert first.mean() == pytest.approx(0.3, abs=0.004)
    for other in (second, np.roll(second, 1), *(np.roll(first, n) for n in (1, 2, 64, 512, 65536))):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01


def test_logits_from_bf16_factors_are_not_rounded_to_bf16():
    x, table = (jnp.asarray(draw(shape), jnp.bfloat16) for shape in ((5, 16), (7, 16)))
    wide_x, wide_table = np.asarray(x, "f8"), np.asarray(table, "f8")
    logits, backward = jax.vjp(unrounded_logits, x, table)
    np.testing.assert_allclose(logits, wide_x @ wide_table.T, atol=1e-5)
    above = draw((5, 7), np.float32)
    wanted = above @ wide_table, above.T @ wide_x
    for found, expected in zip(backward(above), wanted, strict=True):
        np.testing.assert_allclose(np.asarray(found, "f8"), expected, atol=0.05)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_bf16_product_and_its_gradients_round_their_factors_and_nothing_else(transposed):
    x, weights, above = (draw(shape, np.float32) for shape in ((5, 16), (16, 7), (5, 7)))
    turn = np.transpose if transposed else np.asarray

    @jax.jit
    def products(x, weights):
        y, backward = jax.vjp(lambda *factors: bf16_product(*factors, transposed), x, weights)
        return y, *backward(above)

    found = products(x, turn(weights))
    x, weights, d_y = (each.astype(jnp.bfloat16).astype("f8") for each in (x, weights, above))
    for each, expected in zip(found, (x @ weights, d_y @ weights.T, turn(x.T @ d_y)), strict=True):
        np.testing.assert_allclose(each, expected, atol=1e-5)

"""Each fast form gives what the textbook line gives. parity_tests holds the fused attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flax_transformer.fast.attention import scores_for_few_queries
from flax_transformer.fast.products import bf16_product, laid_out_product, unrounded_logits
from flax_transformer.model.dropout import Dropout

draw = np.random.default_rng(0).standard_normal


def test_swapped_scores_give_the_usual_scores_and_gradients():
    queries, keys = (draw((2, 3, count, 8), np.float32) for count in (2, 64))
    scores, backward = jax.vjp(scores_for_few_queries, queries, keys)
    np.testing.assert_allclose(scores, queries @ keys.swapaxes(2, 3), atol=1e-5)
    above = draw(scores.shape, np.float32)
    wanted = above @ keys, above.swapaxes(2, 3) @ queries
    for found, expected in zip(backward(above), wanted, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_hashed_draws_have_their_chance_and_no_pattern():
    @jax.jit
    def flip(seed):
        rngs = {"dropout": jax.random.key(seed)}
        return Dropout(0.3).apply({}, jnp.ones((512, 512)), True, rngs=rngs) == 0

    first, second = np.array(flip(0)), np.array(flip(1))
    assert first.mean() == pytest.approx(0.3, abs=0.004)
    for other in (second, np.roll(second, 1), *(np.roll(first, n) for n in (1, 2, 64, 512, 65536))):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01


def test_logits_from_bf16_factors_are_not_rounded_to_bf16():
    x, kernel = (jnp.asarray(draw(shape), jnp.bfloat16) for shape in ((5, 16), (16, 7)))
    wide_x, wide_kernel = np.asarray(x, "f8"), np.asarray(kernel, "f8")
    logits, backward = jax.vjp(unrounded_logits, x, kernel)
    np.testing.assert_allclose(logits, wide_x @ wide_kernel, atol=1e-5)
    above = draw((5, 7), np.float32)
    wanted = above @ wide_kernel.T, wide_x.T @ above
    for found, expected in zip(backward(above), wanted, strict=True):
        np.testing.assert_allclose(np.asarray(found, "f8"), expected, atol=0.05)


@pytest.mark.parametrize("outputs", [7, 19])
@pytest.mark.parametrize(
    ("form", "dtype"), [(bf16_product, jnp.bfloat16), (laid_out_product, "f4")]
)
def test_a_product_and_its_gradients_round_their_factors_and_nothing_else(form, dtype, outputs):
    x, kernel, above = (
        draw(shape, np.float32) for shape in ((50, 16), (16, outputs), (50, outputs))
    )

    @jax.jit
    def products(x, kernel):
        y, backward = jax.vjp(form, x, kernel)
        return y, *backward(above)

    found = products(x, kernel)
    x, kernel, d_y = (each.astype(dtype).astype("f8") for each in (x, kernel, above))
    for each, expected in zip(found, (x @ kernel, d_y @ kernel.T, x.T @ d_y), strict=True):
        np.testing.assert_allclose(each, expected, atol=1e-5)

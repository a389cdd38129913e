import jax
import numpy as np

from flax_transformer.model.fast_paths import KEYS_PER_QUERY, dot_products


def test_few_queries_against_many_keys_give_the_usual_scores_and_gradients():
    draw = np.random.default_rng(0).standard_normal
    queries, keys = (draw((2, 3, count, 8), np.float32) for count in (2, 2 * KEYS_PER_QUERY))
    assert "optimization_barrier" in str(jax.make_jaxpr(dot_products)(queries, keys))
    scores, backward = jax.vjp(dot_products, queries, keys)
    np.testing.assert_allclose(scores, queries @ keys.swapaxes(2, 3), atol=1e-5)
    above = draw(scores.shape, np.float32)
    wanted = above @ keys, above.swapaxes(2, 3) @ queries
    for found, expected in zip(backward(above), wanted, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)

import jax
import numpy as np
import pytest

from flax_transformer.fast.search.top_k import top_k


@pytest.mark.parametrize(("count", "k"), [(7, 3), (1000, 1), (1009, 4), (4000, 9)])
def test_top_k_equals_a_stable_sort_even_with_ties_and_banned_tokens(count, k):
    scores = np.random.default_rng(0).standard_normal((6, count), np.float32)
    scores[1] = scores[1].round()
    scores[2] = np.sort(scores[2])  # all of the highest in the last block
    scores[3, :-2] = scores[4] = -np.inf
    wanted = np.argsort(-scores, kind="stable")[:, :k]
    best, chosen = jax.jit(top_k, static_argnums=1)(scores, k)
    np.testing.assert_array_equal(chosen, wanted)
    np.testing.assert_array_equal(best, np.take_along_axis(scores, wanted, 1))

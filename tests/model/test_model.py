import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import flax_transformer as ft
from flax_transformer.fast.model import FastPaths, FastTransformer
from flax_transformer.model.embeddings import sinusoids
from flax_transformer.model.masks import padding_mask, segment_mask, sentence_positions

SMALL = {"embed_dim": 12, "num_layers": 1, "num_heads": 3}
VARIANTS = {
    "pre-norm": {"num_layers": 2},
    "post-norm": {"pre_norm": False, "positions": "learned", "max_length": 6, "embed_norm": True},
}
SRC = np.array([[5, 6, 7, 8, 2]])
TGT = np.array([[0, 9, 10, 11]])


def shapes_of(model):
    tree = jax.eval_shape(model.init, jax.random.key(0), SRC, TGT)
    return {name: leaf.shape for name, leaf in flatten_dict(tree["params"], sep=".").items()}


@pytest.fixture(scope="module", params=[*VARIANTS, "fused attention"])
def forward(request, random_params):
    model = ft.create_model(20, 20, **SMALL | VARIANTS.get(request.param, {}))
    if request.param == "fused attention":
        model = FastTransformer(model.config, fast=FastPaths("xla"))
    apply, variables = (
        jax.jit(model.apply),
        {"params": random_params(ft.model.Transformer(model.config))},
    )
    return lambda *ids, **segments: np.asarray(apply(variables, *ids, **segments))


def test_no_output_depends_on_a_later_target_token(forward):
    before = forward(SRC, TGT)[0]
    for place in range(1, 4):
        changed = TGT.copy()
        changed[0, place] = 15
        after = forward(SRC, changed)[0]
        np.testing.assert_array_equal(after[:place], before[:place])
        assert np.abs(after[place:] - before[place:]).max(-1).min() > 1e-4


def test_no_output_depends_on_padding(forward):
    src = np.pad(SRC, [(0, 1), (0, 1)], constant_values=1)
    tgt = np.pad(TGT, [(0, 1), (0, 2)], constant_values=1)
    padded = forward(src, tgt)
    np.testing.assert_allclose(padded[0, :4], forward(SRC, TGT)[0], atol=1e-5)
    assert np.isfinite(padded).all()  # the second row is nothing but padding


def test_no_output_depends_on_another_sentence_in_the_row(forward):
    def packed(other):
        return forward(
            np.array([[other, 4, 2, *SRC[0], *[1] * 3]]),
            np.array([[0, other, *TGT[0], *[1] * 4]]),
            src_segments=np.array([[1] * 3 + [2] * 5 + [0] * 3]),
            tgt_segments=np.array([[1] * 2 + [2] * 4 + [0] * 4]),
        )[0]

    first, second = packed(12), packed(13)
    np.testing.assert_array_equal(first[2:6], second[2:6])
    np.testing.assert_allclose(first[2:6], forward(SRC, TGT)[0], atol=1e-5)
    assert np.abs(first[:2] - second[:2]).max() > 1e-4
    assert np.isfinite(first).all()


def test_attention_weights_come_on_request_and_skip_padding(random_params):
    model = ft.create_model(20, 20, **SMALL)
    apply = jax.jit(functools.partial(model.apply, mutable="intermediates"))
    _, sown = apply({"params": random_params(model)}, np.array([[5, 6, 2, 1, 1]]), TGT)
    weights = np.array(
        sown["intermediates"]["decoder"]["layers_0"]["cross_attention"]["weights"][0]
    )
    assert weights.shape == (1, 3, 4, 5)
    np.testing.assert_allclose(weights[..., :3].sum(-1), 1, atol=1e-6)
    assert not weights[..., 3:].any()


@pytest.mark.parametrize(
    ("source_vocabulary", "settings", "tables"),
    [
        (20, {}, {"tgt_embedding"}),
        (30, {}, {"src_embedding", "tgt_embedding"}),
        (20, {"tie_embeddings": False}, {"src_embedding", "tgt_embedding", "output_embedding"}),
    ],
)
def test_embeddings_are_tied_as_far_as_the_vocabularies_allow(source_vocabulary, settings, tables):
    names = shapes_of(ft.create_model(source_vocabulary, 20, **SMALL, **settings))
    assert {name.split(".")[0] for name in names if name.endswith(".embedding")} == tables


def test_bf16_compute_keeps_float32_weights_and_logits():
    model = ft.create_model(20, 20, dtype=jnp.bfloat16, **SMALL)
    logits, variables = jax.eval_shape(model.init_with_output, jax.random.key(0), SRC, TGT)
    assert {leaf.dtype.name for leaf in jax.tree.leaves((logits, variables))} == {"float32"}
    features = functools.partial(model.apply, method="features")
    assert jax.eval_shape(features, variables, SRC, TGT).dtype == jnp.bfloat16


def test_rows_longer_than_the_learned_positions_are_refused():
    with pytest.raises(ft.InputError, match="4 learned positions"):
        shapes_of(ft.create_model(20, 20, positions="learned", max_length=4, **SMALL))


def test_sinusoids_follow_the_formula():
    expected = [np.sin(3), np.cos(3), np.sin(0.03), np.cos(0.03)]
    np.testing.assert_allclose(sinusoids(5, 4)[3], expected)


def test_positions_restart_with_each_sentence():
    positions = jax.jit(sentence_positions)(np.array([[1, 1, 1, 2, 3, 3]]))
    assert positions.tolist() == [[0, 1, 2, 0, 0, 1]]


def test_a_packed_rows_mask_is_each_sentences_own_padding_mask():
    queries, keys = np.array([[1, 1, 2, 0]]), np.array([[1, 2, 2, 2, 0]])
    apart = [padding_mask(queries == number, keys == number) for number in (1, 2)]
    np.testing.assert_array_equal(segment_mask(queries, keys), apart[0] | apart[1])


@pytest.mark.parametrize(
    ("src", "tgt", "message"),
    [
        (np.array([[5, 20]]), TGT, "src holds the id 20.* 0 to 19"),
        (SRC, jnp.array([[0, -100]]), "tgt holds the id -100"),
        (SRC[0], TGT, r"src must be .*\[batch, length\].*\[5\]"),
        (SRC, TGT[None], "tgt must be"),
        (SRC.astype("f4"), TGT, "integer ids"),
        ([[5, 6]], TGT, "not a list"),
    ],
)
def test_inputs_that_are_not_rows_of_known_ids_are_refused(random_params, src, tgt, message):
    model = ft.create_model(20, 20, **SMALL)
    with pytest.raises(ft.InputError, match=message):
        model.apply({"params": random_params(model)}, src, tgt)

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import flax_transformer as ft
from flax_transformer.config import PRESETS, TrainConfig, settings_of
from flax_transformer.data.batches import Layout, PaddedBatches, fill_batch
from flax_transformer.data.packing import Shape
from flax_transformer.data.tokens import TokenizedPairs
from flax_transformer.training.loss import summed_loss
from flax_transformer.training.muon import orthogonalize
from flax_transformer.training.schedule import learning_rate
from flax_transformer.training.step import init_state, loss_and_gradients, train_step

MODEL = ft.create_model(20, 20, embed_dim=8, num_layers=1, num_heads=2, dropout=0.0)
PAIRS = TokenizedPairs.from_ids(
    [([3, 4, 2], [5, 2]), ([6, 2], [7, 8, 9, 10, 11, 2]), ([9, 9, 8, 2], [2]), ([4, 2], [3, 2])]
)
BATCH = fill_batch(PAIRS, Layout([[0, 3], [1], [2]], Shape(3, 6, 7)), MODEL.config)


def test_a_batch_restarts_the_decoder_input_with_each_sentence():
    assert BATCH.src[0].tolist() == [3, 4, 2, 4, 2, 1]
    assert BATCH.tgt[0].tolist() == [0, 5, 0, 3, 1, 1, 1]
    assert BATCH.labels[0].tolist() == [5, 2, 3, 2, 1, 1, 1]
    assert BATCH.tgt_segments[0].tolist() == [1, 1, 2, 2, 0, 0, 0]
    assert (BATCH.count_pairs(), BATCH.count_tokens()) == (4, 22)


def test_the_chunked_loss_and_its_gradients_equal_optaxs():
    rng = np.random.default_rng(0)
    x, table, bias = (rng.normal(size=s).astype("f4") for s in ((19, 43, 6), (11, 6), (11,)))
    labels, real = rng.integers(11, size=(19, 43)), rng.random((19, 43)) < 0.8

    def plain(x, table, bias):
        targets = optax.smooth_labels(jax.nn.one_hot(labels, 11), 0.1)
        return 0.5 * (optax.softmax_cross_entropy(x @ table.T + bias, targets) * real).sum()

    def ours(x, table, bias):
        return 0.5 * summed_loss(x, table, bias, labels, real, 0.1)

    results = [jax.jit(jax.value_and_grad(f, (0, 1, 2)))(x, table, bias) for f in (ours, plain)]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), *results)


def test_the_loss_needs_less_memory_than_one_array_of_logits():
    tokens, vocab = 4096, 8000
    x, table = (jax.ShapeDtypeStruct((rows, 16), jnp.float32) for rows in (tokens, vocab))
    labels = jax.ShapeDtypeStruct((tokens,), jnp.int32)
    loss = jax.value_and_grad(lambda x, t, y: summed_loss(x, t, None, y, y > 0, 0.1), (0, 1))
    memory = jax.jit(loss).lower(x, table, labels).compile().memory_analysis()
    assert 0 < memory.temp_size_in_bytes < 4 * tokens * vocab / 2


def test_accumulation_weighs_unequal_parts_by_their_tokens(random_params):
    params, compute = random_params(MODEL), jax.jit(loss_and_gradients, static_argnums=(0, 1))
    whole, parts = (
        compute(MODEL, TrainConfig(accumulate=count), params, BATCH, jax.random.key(0))
        for count in (1, 2)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), whole, parts)


def test_the_step_reuses_its_buffers_and_compiles_once(random_params):
    config = TrainConfig(lr=0.03)
    first = state = init_state(random_params(MODEL), config)
    before, losses = train_step._cache_size(), []
    for step in range(60):
        state, metrics = train_step(MODEL, config, state, BATCH, np.float32(step / 60))
        losses.append(float(metrics.loss))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(first.params))
    assert train_step._cache_size() == before + 1
    assert losses[-1] < losses[0] / 2


def test_the_tutorial_preset_gives_the_tutorials_logged_rates():
    config = TrainConfig(**settings_of(TrainConfig, PRESETS["tutorial"]))
    epoch = PaddedBatches(np.full((176_943, 2), 30), config.batch_pairs, 0).steps_per_epoch
    config = replace(config, epochs=None, steps=config.epochs * epoch)
    rates = [learning_rate((n * epoch - 1) / config.steps, config) for n in range(1, 6)]
    assert [float(f"{rate:.3g}") for rate in rates] == [999e-6, 970e-6, 883e-6, 750e-6, 587e-6]


def test_the_schedule_warms_up_falls_and_stays_at_zero():
    rates = learning_rate(np.arange(9) / 6, TrainConfig(steps=6, warmup=1 / 3, lr=1))
    np.testing.assert_allclose(rates, [0, 0.5, 1, 0.8536, 0.5, 0.1464, 0, 0, 0], atol=1e-4)
    assert learning_rate(0.0, TrainConfig(steps=1, lr=1)) == 1
    waves = TrainConfig(warmup=0, num_cycles=1, lr=1)
    assert learning_rate(0.5, waves) == pytest.approx(0, abs=1e-6)


def test_muon_keeps_the_singular_vectors_and_evens_out_the_values():
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.normal(size=(9, 5)), full_matrices=False)
    matrix = left * [100, 50, 30, 20, 10] @ right
    values = left.T @ np.array(jax.jit(orthogonalize)(matrix)) @ right.T
    np.testing.assert_allclose(values, np.diag(np.diag(values)), atol=1e-4)
    assert 0.6 < np.diag(values).min() <= np.diag(values).max() < 1.25
    assert not np.any(jax.jit(orthogonalize)(0 * matrix))

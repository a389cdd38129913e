from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

import flax_transformer as ft
from flax_transformer.config import PRESETS, T5_FORM, TrainConfig, settings_of
from flax_transformer.data.batches import Layout, PaddedBatches, Position, fill_batch
from flax_transformer.data.packing import Shape
from flax_transformer.data.tokenizing.tokens import TokenizedPairs
from flax_transformer.devices.hardware import detect
from flax_transformer.fast.model import FastPaths, FastTransformer
from flax_transformer.fast.training import compiling
from flax_transformer.fast.training.loss import batch_loss, sum_in_chunks
from flax_transformer.fast.training.step import StepPlan, summed_gradients, train_step
from flax_transformer.fast.training.stepper import Stepper
from flax_transformer.model import init_params
from flax_transformer.training import step as plain
from flax_transformer.training.loss import summed_loss
from flax_transformer.training.muon import orthogonalize
from flax_transformer.training.schedule import learning_rate
from flax_transformer.training.state import init_state

MODEL = ft.create_model(20, 20, embed_dim=8, num_layers=1, num_heads=2, dropout=0.0)
FAST = FastTransformer(MODEL.config)
PAIRS = TokenizedPairs.from_ids(
    [([3, 4, 2], [5, 2]), ([6, 2], [7, 8, 9, 10, 11, 2]), ([9, 9, 8, 2], [2]), ([4, 2], [3, 2])]
)
BATCH = fill_batch(PAIRS, Layout([[0, 3], [1], [2]], Shape(3, 6, 7)), MODEL.config)


def test_a_batch_restarts_the_decoder_input_with_each_sentence():
    assert BATCH.src[0].tolist() == [3, 4, 2, 4, 2, 1]
    assert BATCH.tgt[0].tolist() == [0, 5, 0, 3, 1, 1, 1]
    assert BATCH.labels[0].tolist() == [5, 2, 3, 2, 1, 1, 1]
    assert BATCH.tgt_segments[0].tolist() == [1, 1, 2, 2, 0, 0, 0]
    assert BATCH.count_tokens() == 22


def of_tokens(weights, tokens, z_loss=0.0):
    (table, bias), (x, labels, real) = weights, tokens
    logits = x @ table.T + bias
    extra = z_loss * (jax.nn.logsumexp(logits, -1) ** 2).sum(where=real) if z_loss else 0
    return summed_loss(logits, labels, real, 0.1) + extra


@pytest.mark.parametrize("z_loss", [0, 0.3], ids=["plain", "with a new term"])
def test_the_chunked_loss_and_its_gradients_equal_optaxs(z_loss):
    rng = np.random.default_rng(0)
    x, table, bias = (rng.normal(size=s).astype("f4") for s in ((19, 43, 6), (11, 6), (11,)))
    labels, real = rng.integers(11, size=(19, 43)), rng.random((19, 43)) < 0.8

    def by_optax(x, table, bias):
        logits, targets = x @ table.T + bias, optax.smooth_labels(jax.nn.one_hot(labels, 11), 0.1)
        extra = z_loss * jnp.log(jnp.exp(logits).sum(-1)) ** 2
        return 0.5 * ((optax.softmax_cross_entropy(logits, targets) + extra) * real).sum()

    def ours(x, table, bias):
        loss = partial(of_tokens, z_loss=z_loss)
        return 0.5 * sum_in_chunks(loss, (table, bias), (x, labels, real))

    results = [jax.jit(jax.value_and_grad(f, (0, 1, 2)))(x, table, bias) for f in (ours, by_optax)]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), *results)


def test_the_loss_needs_less_memory_than_one_array_of_logits():
    tokens, vocab = 4096, 8000
    x, table = (jax.ShapeDtypeStruct(shape, "f4") for shape in ((1, tokens, 16), (vocab, 16)))
    labels = jax.ShapeDtypeStruct((1, tokens), jnp.int32)

    def loss(x, table, labels):
        return sum_in_chunks(of_tokens, (table, 0.0), (x, labels, labels > 0))

    program = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(x, table, labels).compile()
    assert 0 < program.memory_analysis().temp_size_in_bytes < 4 * tokens * vocab / 2


def assert_close(found, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, wanted)


def test_accumulation_weighs_unequal_parts_by_their_tokens(random_params):
    params, compute = random_params(MODEL), jax.jit(summed_gradients, static_argnums=0)
    whole, parts = (
        compute(StepPlan(FAST, config), params, None, BATCH, jax.random.key(0), 11)
        for config in (TrainConfig(), TrainConfig(accumulate=2))
    )
    assert_close(parts, whole)


def test_the_fast_step_is_the_plain_one_also_with_dropout_remat_and_micro_batches(random_params):
    model = ft.create_model(20, 20, embed_dim=8, num_layers=1, num_heads=2, dropout=0.3, **T5_FORM)
    config = TrainConfig(optimizer="muon")
    state = init_state(random_params(model), config)
    wanted, metrics = plain.train_step(model, config, state, BATCH, 0.5)
    fast = FastTransformer(model.config, fast=FastPaths(remat=True, laid_out=True))
    found = train_step(StepPlan(fast, config, pieces=2), state, BATCH, 0.5)
    assert_close(found, (wanted, metrics))


def test_remat_keeps_far_less_for_the_backward_pass(random_params):
    params, batch = random_params(MODEL), jax.tree.map(lambda x: np.tile(x, (20, 1)), BATCH)

    def kept(model):
        def backward(params):
            return jax.vjp(lambda params: batch_loss(model, params, batch, 0.1), params)[1]

        return sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(backward, params)))

    assert kept(FAST.clone(fast=FastPaths(remat=True))) < kept(FAST) / 3


def first_step(hardware, model, params):
    config = TrainConfig()
    stepper = Stepper(model.config, config, hardware, init_state(params, config))
    return stepper.step(
        next(stepper.feed(PAIRS, PaddedBatches(PAIRS.lengths, 4, 0), Position())), 0.5
    )


def test_a_large_models_state_leaves_the_devices_for_a_validation_and_comes_back(random_params):
    config = TrainConfig()
    stepper = Stepper(MODEL.config, config, detect(), init_state(random_params(MODEL), config))
    ready = next(stepper.feed(PAIRS, PaddedBatches(PAIRS.lengths, 4, 0), Position()))
    first = stepper.step(ready, 0.5)
    stepper.hardware = replace(stepper.hardware, memory=1000)
    stepper.fetch()
    assert all(isinstance(each, np.ndarray) for each in jax.tree.leaves(stepper.state))
    assert stepper.step(ready, 0.5).loss < first.loss
    assert stepper.state.step == 2


def test_training_falls_back_when_cudnn_does_not_work(random_params, capsys):
    model = ft.create_model(20, 20, embed_dim=8, num_layers=1, num_heads=1, dropout=0.0)
    without_cudnn = replace(detect(), on_cpu=False, has_bf16=True)  # this CPU, taken for a GPU
    assert np.isfinite(first_step(without_cudnn, model, random_params(model)).loss)
    assert "using our own" in capsys.readouterr().err


def test_a_kernel_that_gives_the_relative_bias_no_gradient_is_not_used(monkeypatch, capsys):
    real = jax.nn.dot_product_attention

    def attention(q, k, v, bias, mask, implementation):
        return real(
            q, k, v, jax.lax.stop_gradient(bias) if implementation == "cudnn" else bias, mask
        )

    monkeypatch.setattr(jax.nn, "dot_product_attention", attention)
    assert compiling.kernel_works("cudnn", MODEL.config, 5, 6)
    assert not compiling.kernel_works("cudnn", replace(MODEL.config, positions="relative"), 5, 6)
    assert "its gradients are wrong" in capsys.readouterr().err


def test_a_step_that_cannot_fit_is_refused_and_not_blamed_on_cudnn(random_params, capsys):
    with pytest.raises(ft.InputError, match="out of memory"):
        first_step(replace(detect(), memory=1000), MODEL, random_params(MODEL))
    assert "cuDNN" not in capsys.readouterr().err


def test_branch_init_scales_the_last_matrix_of_each_sublayer_alone():
    usual, small = (flatten_dict(init_params(MODEL, 0, scale), sep=".") for scale in (1, 0.25))
    changed = [name for name in usual if not np.array_equal(usual[name], small[name])]
    assert len(changed) == 5
    for name in changed:
        assert name.endswith(("attention.output.kernel", "contract.kernel"))
        np.testing.assert_array_equal(small[name], usual[name] / 4)


def test_the_step_reuses_its_buffers_and_compiles_once(random_params):
    config = TrainConfig(lr=0.03)
    first = state = jax.tree.map(jnp.array, init_state(random_params(MODEL), config))
    before, losses = train_step._cache_size(), []
    for step in range(60):
        state, metrics = train_step(StepPlan(FAST, config), state, BATCH, np.float32(step / 60))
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

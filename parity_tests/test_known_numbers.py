"""Where the frameworks' defaults differ: the right value, worked out by hand, on both sides."""

import math
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from numpy.testing import assert_allclose

import torch_reference
from flax_transformer.config import TrainConfig
from flax_transformer.data.batches import Layout
from flax_transformer.data.packing import Shape
from flax_transformer.fast.model import FastPaths
from flax_transformer.interop.twin import to_torch
from flax_transformer.model import attention, create_model, dropout, feed_forward, init_params, norm
from flax_transformer.parity.compiling import quick_jit
from flax_transformer.parity.difference import relative_error
from flax_transformer.parity.twin import decoding, training, values
from flax_transformer.parity.twin.subject import Subject, computing_in
from flax_transformer.parity.twin.tolerances import measure
from flax_transformer.training import loss, optimizer, schedule
from parity_tests.settings import subject_for, using
from torch_reference import config as twin_config
from torch_reference.model import attention as twin_attention
from torch_reference.model import dropout as twin_dropout
from torch_reference.model import feed_forward as twin_feed_forward
from torch_reference.model import norm as twin_norm
from torch_reference.training import loss as twin_loss
from torch_reference.training import optimizer as twin_optimizer
from torch_reference.training import schedule as twin_schedule


@pytest.mark.parametrize(
    ("x", "expected"),
    [([-0.001, 0.001], 0.3015), ([9999.0, 10001.0], 1.0), ([1.0, 3.0], 1.0)],
    ids=["epsilon is 1e-5", "variance does not cancel", "deviation is biased"],
)
def test_layer_norm(x, expected):
    params = {"params": {"scale": np.ones(2, np.float32), "bias": np.zeros(2, np.float32)}}
    in_flax = jax.jit(norm.LayerNorm().apply)(params, np.float32(x))
    in_torch = twin_norm.LayerNorm(2)(torch.tensor(x)).detach()
    assert_allclose([in_flax, in_torch], [[-expected, expected]] * 2, atol=5e-5)


def test_gelu_is_the_exact_one():
    in_flax = jax.jit(feed_forward.ACTIVATIONS["gelu"])(-2.7)
    in_torch = twin_feed_forward.ACTIVATIONS["gelu"](torch.tensor(-2.7))
    assert_allclose([in_flax, in_torch], -0.0093608, atol=3e-7)


def test_comparisons_forbid_tf32_in_both_frameworks(request):
    products = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, products, "fp32_precision", products.fp32_precision))
    products.fp32_precision = "tf32"
    with computing_in("float32"):
        assert products.fp32_precision == "ieee"
        assert "HIGHEST" in jax.jit(jnp.matmul).lower(np.eye(2), np.eye(2)).as_text()
    assert products.fp32_precision == "tf32"


def test_true_means_visible_and_a_fully_masked_row_is_zero():
    scores = np.log([[1, 3, 100], [1, 2, 3]], dtype=np.float32)
    mask = np.array([[True, True, False], [False, False, False]])

    def first_column(scores):
        weights = attention.MaskedSoftmax().apply({}, scores, mask)
        return weights[:, 0].sum(), weights

    gradient, weights = jax.jit(jax.grad(first_column, has_aux=True))(scores)
    leaf = torch.tensor(scores, requires_grad=True)
    twin_weights = twin_attention.MaskedSoftmax()(leaf, torch.tensor(mask))
    twin_weights[:, 0].sum().backward()
    assert_allclose([weights, twin_weights.detach()], [[[0.25, 0.75, 0], [0, 0, 0]]] * 2, 1e-6)
    assert_allclose([gradient, leaf.grad], [[[3 / 16, -3 / 16, 0], [0, 0, 0]]] * 2, 1e-6)


def test_padding_anywhere_gives_the_same_logits():
    subject = subject_for("default")
    src = np.array([[1, 1, 5, 6, 2], [1, 1, 1, 1, 1], [7, 1, 8, 2, 1]])
    tgt = np.array([[0, 4, 1], [0, 5, 6], [0, 1, 9]])
    with computing_in("float64"):
        model, params = subject.flax("float64")
        in_flax = quick_jit(model.apply)({"params": params}, src, tgt)
        in_torch = subject.twin("float64").cpu()(torch.tensor(src), torch.tensor(tgt))
        assert relative_error(in_flax, in_torch) < 1e-10


def test_test_weights_have_no_zeros_ones_or_equal_axes_to_hide_behind():
    subject = subject_for("default")
    config = subject.config
    assert all(leaf.std() > 0.05 for leaf in jax.tree.leaves(subject.params))
    sizes = [*subject.sample.shape, config.embed_dim, config.hidden_dim, config.tgt_vocab_size]
    sizes += [config.num_heads, config.embed_dim // config.num_heads]
    assert len(set(sizes)) == len(sizes)


def test_relative_positions_start_by_favouring_near_tokens():
    settings = {"embed_dim": 8, "num_heads": 4, "num_layers": 1, "positions": "relative"}
    model, twin = create_model(5, 5, **settings), torch_reference.create_model(5, 5, **settings)
    in_flax = to_torch(model.config, init_params(model))
    encoder, decoder = (f"{stack}.relative.table.weight" for stack in ("encoder", "decoder"))
    for name in encoder, decoder:
        assert_allclose(in_flax[name], twin.get_parameter(name).detach(), atol=1e-6)
    assert_allclose(in_flax[decoder][2], [0, 1, 1.5, 1.75])  # two tokens back
    assert_allclose(in_flax[encoder][[1, 17]], [[2, 0, 2, 1.5], [0, 2, 1.5, 2]])  # before, after


def test_a_tied_table_gets_the_sum_of_its_three_gradients():
    subject = subject_for("default")
    tied = subject.twin("float64").cpu()
    apart = torch_reference.create_model(
        **vars(tied.config) | {"tie_embeddings": False}, dtype=torch.float64
    )
    apart.load_state_dict(tied.state_dict())
    for model in (tied, apart.eval()):
        model(torch.tensor([[4, 5, 2]]), torch.tensor([[0, 6]])).square().sum().backward()
    tables = apart.src_embedding, apart.tgt_embedding, apart.output_embedding
    assert tied.src_embedding.weight is tied.tgt_embedding.weight is tied.output_embedding.weight
    assert_allclose(tied.tgt_embedding.weight.grad, sum(t.weight.grad for t in tables), atol=1e-10)


@pytest.mark.parametrize("embed_init", ["normal", "xavier"])
def test_each_weight_starts_with_the_same_mean_and_deviation(embed_init):
    settings = {"embed_dim": 64, "num_layers": 1, "positions": "learned", "output_bias": True}
    model = create_model(256, 256, embed_init=embed_init, **settings)
    in_flax = to_torch(model.config, init_params(model, 0))
    torch.manual_seed(0)
    twin = torch_reference.create_model(256, 256, embed_init=embed_init, **settings)
    for name, parameter in twin.named_parameters():
        ours, theirs = in_flax[name], parameter.detach().numpy()
        five_sigma = 5 * ours.std() * math.sqrt(2 / ours.size)
        assert abs(ours.mean() - theirs.mean()) <= five_sigma, name
        assert abs(ours.std() - theirs.std()) <= five_sigma, name


def test_dropout_drops_its_share_on_both_sides():
    ones = np.ones(100_000, np.float32)
    in_flax = dropout.Dropout(0.3).apply({}, ones, True, rngs={"dropout": jax.random.key(0)})
    torch.manual_seed(0)
    for dropped in (np.asarray(in_flax), twin_dropout.Dropout(0.3)(torch.tensor(ones)).numpy()):
        assert (dropped == 0).mean() == pytest.approx(0.3, abs=0.006)
        assert dropped.max() == pytest.approx(1 / 0.7)


def test_only_the_key_bias_has_no_true_gradient_and_only_it_has_a_floor():
    twin = subject_for("default").twin("float64").cpu()
    twin(torch.tensor([[4, 5, 2]]), torch.tensor([[0, 6]])).square().mean().backward()
    for name, parameter in twin.named_parameters():
        is_zero = bool(parameter.grad.abs().max() < 1e-14)
        assert is_zero == name.endswith("key.bias")
        assert measure(name, "gradient", [1e-12], [-1e-12], 1e-10).ok == is_zero


def test_decay_is_the_rate_times_the_weight():
    adamw = optimizer.make_optimizer(0.1, TrainConfig(weight_decay=0.1))
    one = jnp.ones(1)
    in_flax = optax.apply_updates(one, adamw.update(0 * one, adamw.init(one), one)[0])
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.data.fill_(1)
    layer.weight.grad = torch.zeros(1, 1)
    twin_optimizer.adamw(layer, twin_config.TrainConfig(lr=0.1, weight_decay=0.1)).step()
    assert_allclose([in_flax.item(), layer.weight.item()], 0.99, 1e-6)


@pytest.mark.parametrize(("limit", "expected"), [(1, [0.6, 0.8]), (9, [3, 4]), (0, [3, 4])])
def test_clipping_divides_by_the_plain_norm(limit, expected):
    gradient = torch.tensor([3.0, 4.0], dtype=torch.float64)
    with computing_in("float64"):
        clipped, size = jax.device_get(optimizer.clip_gradients({"w": np.array([3.0, 4.0])}, limit))
    assert size == twin_optimizer.clip_gradients([gradient], limit).item() == 5
    assert_allclose([clipped["w"], gradient], [expected] * 2, 1e-15)


def rates(progress, **settings):
    with computing_in("float64"):
        in_flax = np.asarray(schedule.learning_rate(np.array(progress), TrainConfig(**settings)))
    config = twin_config.TrainConfig(**settings)
    return [in_flax, [twin_schedule.learning_rate(each, config) for each in progress]]


def test_warm_up_keeps_float64():
    assert_allclose(rates([1 / 30], steps=30, warmup=0.1, lr=1.0), 1 / 3, 1e-15)


def test_the_schedule_warms_up_falls_and_stays_at_zero():
    found = rates([n / 6 for n in range(9)], steps=6, warmup=2 / 6, lr=1.0)
    assert_allclose(found, [[0, 0.5, 1, 0.8536, 0.5, 0.1464, 0, 0, 0]] * 2, atol=5e-5)


def test_a_run_of_one_step_takes_it_at_the_peak():
    assert_allclose(rates([0.0], steps=1, lr=1.0), 1)


def test_attention_keeps_float64():
    """`jax.nn.dot_product_attention` would round this softmax to float32, and give 0.5."""
    with computing_in("float64"):
        weights = attention.MaskedSoftmax().apply({}, np.array([0, 4e-9]), np.array([True, True]))
        assert float(weights[1]) == pytest.approx(0.5 + 1e-9, abs=1e-15)


def on_the_kink():
    """One token's inputs to the first ReLU are all 0, but for rounding."""
    subject = subject_for("default")
    before = values.flax_values(subject, "float32")["encoder.layers.0.feed_forward.expand"]
    params = jax.tree.map(np.copy, subject.params)
    params["encoder"]["layers_0"]["feed_forward"]["expand"]["bias"] -= before[0, 0]
    return replace(subject, params=params)


@using("default")
def test_relu_gates_are_shared_in_the_gradient_check(monkeypatch):
    values.check_gradients(on_the_kink(), "float32").assert_ok()
    monkeypatch.setattr(values, "_sharing_gates", lambda _: None)
    assert not values.check_gradients(on_the_kink(), "float32").ok


@using("default")
def test_the_packed_step_is_moved_off_the_kink(monkeypatch):
    training.check_packed(on_the_kink(), "float32").assert_ok()
    monkeypatch.setattr(training, "KINK_MARGIN", 0)
    assert not training.check_packed(on_the_kink(), "float32").ok


def test_the_twins_loss_is_cross_entropy_and_accurate_when_confident():
    torch.manual_seed(0)
    labels = torch.randint(5000, (16,))
    logits = torch.randn(16, 5000) + 11 * torch.nn.functional.one_hot(labels, 5000)
    exact, wide, narrow = (
        logits.to(dtype).clone().requires_grad_()
        for dtype in (torch.float64, torch.float64, torch.float32)
    )
    stock = torch.nn.functional.cross_entropy(exact, labels, reduction="sum", label_smoothing=0.1)
    stock.backward()
    for leaf, tolerance in (wide, 1e-12), (narrow, 2e-5):
        ours = twin_loss.summed_loss(leaf, labels, labels >= 0, 0.1)
        ours.backward()
        assert relative_error(ours, stock) < tolerance
        assert relative_error(leaf.grad, exact.grad) < tolerance


def test_lockstep_peaks_at_a_rate_that_keeps_right_models_together():
    peak = max(rates([n / 200 for n in range(200)], steps=200, lr=training.RECIPE.lr)[1])
    assert peak == pytest.approx(3e-3)


def test_label_smoothing():
    logits = np.log([[0.1, 0.2, 0.6, 0.1]], dtype=np.float32)
    labels, real = np.array([2]), np.array([True])
    in_flax = loss.summed_loss(logits, labels, real, 0.1)
    in_torch = twin_loss.summed_loss(*map(torch.tensor, (logits, labels, real)), 0.1)
    assert_allclose([in_flax, in_torch], 0.62788, atol=5e-6)


def test_a_batch_cut_into_unequal_parts_gives_the_twins_step():
    subject = replace(subject_for("untied").without_dropout(), fast=FastPaths())
    layout = Layout([[0, 1, 2], [3], [4, 5], [6]], Shape(5, 27, 33))
    recipe = replace(training.RECIPE, accumulate=3)
    training.train_both(subject, recipe, "in parts", [layout], start=100).assert_ok()


@pytest.mark.parametrize(("gap", "ok"), [(1e-6, True), (1e-2, False)])
def test_float32_tokens_may_part_only_at_a_near_tie(gap, ok):
    subject = subject_for("post-norm")
    params = jax.tree.map(np.copy, subject.params)
    table, bias = params["tgt_embedding"]["embedding"], params["output_bias"]
    table[6], bias[5], bias[6] = table[5], 0, gap
    twin = Subject(subject.config, params, []).twin("float32").cpu()
    check = decoding.same_but_for_a_tie("here", twin, torch.tensor([7, 2]), [0, 5, 2], [0, 6, 2])
    assert check.ok == ok

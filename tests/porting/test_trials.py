"""Faults that need other padding, ids, lengths or constants than the example has."""

from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from flax_transformer.parity import compare_modules, transfer_weights
from tests.porting.originals import IDS, PADDING, VOCAB, WIDTH, X
from tests.porting.test_verdict import Model, Port, attention, compared, dense, linear

ONES = np.ones((3, 5), np.float32)


def assert_needs(trial, model, port, *inputs):
    """The port fails in this trial, and in no other."""
    report = compared(model, port, *inputs, diagnose=False)
    assert not report.ok and f"add {trial!r} to `excuse`" in report.summary(), report
    assert compared(model, port, *inputs, excuse=[trial]).ok


@pytest.mark.parametrize("keep", [~PADDING, np.ones((3, 5), bool)])
def test_a_port_that_takes_padding_to_be_on_the_right_fails(keep):
    model = Model(lambda m, x, keep: (m.dense(x) * keep[..., None]).sum(1), dense=linear())

    def by_length(_, x, keep):
        return (dense(x) * (jnp.arange(x.shape[1]) < keep.sum(1)[:, None])[..., None]).sum(1)

    assert_needs("left padding", model, by_length, X, keep)


def test_a_query_that_sees_no_key_must_not_give_nan():
    def forward(m, x, keep):
        mask = keep[:, None] & torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()
        return torch.nn.functional.scaled_dot_product_attention(m.dense(x), x, x, mask)

    def port(hidden, _, x, keep):
        mask = keep[:, None] & jnp.tri(x.shape[1], dtype=bool)
        return nn.softmax(jnp.where(mask, dense(x) @ x.mT / WIDTH**0.5, hidden)) @ x

    model = Model(forward, dense=linear())
    compared(model, partial(port, -1e9), X, ~PADDING).assert_ok()
    assert_needs("left padding", model, partial(port, -jnp.inf), X, ~PADDING)


def test_left_padding_is_not_held_against_a_port_that_reads_the_first_position():
    model = Model(lambda m, x, hide: m.mix(x, x, x, hide)[0][:, 0], mix=attention())

    def port(_, x, hide):
        return nn.MultiHeadAttention(2)(x, mask=nn.make_attention_mask(~hide, ~hide))[:, 0]

    compared(model, port, X, PADDING).assert_ok()


@pytest.mark.parametrize(
    "fault",
    [
        lambda table, ids: table(ids) * (ids != 0)[..., None],
        lambda table, ids: table(ids) * (ids != 777)[..., None],
        lambda table, ids: table(jnp.minimum(ids, 900)),
    ],
)
def test_a_fault_at_ids_that_the_example_lacks_fails(fault):
    def port(_, ids):
        return fault(nn.Embed(1000, WIDTH), ids)

    assert_needs("other ids", torch.nn.Embedding(1000, WIDTH), port, IDS + 5)


def test_a_port_may_rely_on_the_zeros_of_a_padding_row():
    def port(_, ids):
        return nn.Embed(VOCAB, WIDTH)(ids) * (ids != 0)[..., None]

    compared(torch.nn.Embedding(VOCAB, WIDTH, padding_idx=0), port, IDS.clip(1)).assert_ok()


def test_a_window_wider_than_the_example_is_checked():
    def port(window, _, x):
        near = abs(np.arange(x.shape[1])[:, None] - np.arange(x.shape[1])) < window
        return nn.MultiHeadAttention(2)(x, mask=near)

    model = Model(lambda m, x: m.mix(x, x, x)[0], mix=attention())
    assert_needs("other lengths", model, partial(port, 32), X)
    assert "sliding window of 32" in compared(model, partial(port, 32), X).first_difference.cause


def test_lengths_that_are_all_full_are_shortened():
    def forward(m, x, lengths):
        return m.dense(x)[torch.arange(len(x)), lengths - 1]

    model, lengths = Model(forward, dense=linear()), np.full(3, 5)
    compared(model, lambda _, x, n: dense(x)[jnp.arange(len(x)), n - 1], X, lengths).assert_ok()
    assert_needs("other lengths", model, lambda _, x, n: dense(x)[:, -1], X, lengths)


def test_a_port_that_is_written_for_one_length_passes_with_a_warning():
    report = compared(linear(), lambda _, x: dense(x) * np.ones((5, 1)), X)
    assert report.ok and "other lengths was left out" in report.summary()


def with_buffers(forward, persistent=True, **buffers):
    model = Model(forward, dense=linear())
    for name, value in buffers.items():
        model.register_buffer(name, torch.full([WIDTH], value), persistent)
    return model


@pytest.mark.filterwarnings("ignore:these PyTorch tables")
def test_a_saved_buffer_of_ones_that_the_port_ignores_fails_unless_it_is_excused():
    def scaled(m, x):
        return m.dense(x) * m.gain

    model = with_buffers(scaled, gain=1.0)
    assert "add 'gain' to `excuse`" in compared(model, lambda _, x: dense(x), X).summary()
    assert compared(model, lambda _, x: dense(x), X, excuse=["gain"]).ok
    assert compared(with_buffers(scaled, persistent=False, gain=1.0), lambda _, x: dense(x), X).ok
    assert compared(with_buffers(scaled, gain=0.5), lambda _, x: dense(x) / 2, X).ok


@pytest.mark.parametrize(
    ("use", "is_right"),
    [
        (lambda y, a, b: (y - a).clip(0) + b, True),
        (lambda y, a, b: (y + a).clip(0) + b, False),
        (lambda y, a, b: (y - b).clip(0) + a, False),
        (lambda y, a, b: (y - a[::-1]).clip(0) + b, False),
        (lambda y, a, b: y.clip(0) + b, False),
    ],
)
def test_buffers_of_zeros_that_the_port_holds_are_varied(use, is_right):
    def port(self, x):
        a, b = (self.variable("fixed", name, jnp.zeros, WIDTH).value for name in ("low", "high"))
        return use(dense(x), a, b)

    model = with_buffers(lambda m, x: (m.dense(x) - m.low).relu() + m.high, low=0.0, high=0.0)
    variables = transfer_weights(model, Port(port), X, mapping={"low": "low", "high": "high"})
    assert compare_modules(model, Port(port), variables, X).ok == is_right


@pytest.mark.parametrize("fault", [jnp.square, jnp.abs, lambda w: w > 0])
def test_real_ones_that_pytorch_multiplies_by_get_other_values(fault):
    model = Model(lambda m, x, w: m.dense(x) * w[..., None], dense=linear())
    assert_needs("real values", model, lambda _, x, w: dense(x) * fault(w)[..., None], X, ONES)


def test_real_ones_that_pytorch_turns_into_a_mask_stay_one():
    model = Model(lambda m, x, keep: m.mix(x, x, x, (1 - keep) * -1e9)[0], mix=attention())

    def port(_, x, keep):
        return nn.MultiHeadAttention(2)(x, mask=keep[:, None, None] > 0)

    compared(model, port, X, ONES).assert_ok()


def test_a_real_input_of_the_port_alone_hides_nothing():
    def report(function, x, extra, **settings):
        model = Model(lambda m, x: m.dense(x.relu()) + torch.arange(WIDTH), dense=linear())
        port, own = Port(function), {"flax_inputs": (x, extra)}
        variables = transfer_weights(model, port, x, **own)
        return compare_modules(model, port, variables, x, **own, **settings)

    def shifted(_, x, offset):
        return dense(nn.relu(x)) + jnp.arange(WIDTH) + offset

    table, zeros = np.arange(WIDTH, dtype=np.float32), np.zeros(WIDTH, np.float32)
    assert report(lambda _, x, table: dense(nn.relu(x)) + table, np.abs(X), table).ok
    assert not report(lambda _, x, table: dense(x) + table, np.abs(X), table).ok
    assert "add 'input 1' to `excuse`" in report(shifted, X, zeros).summary()
    assert report(shifted, X, zeros, excuse=["input 1"]).ok


POSITIONS = np.tile(np.arange(5), (3, 1))


@pytest.mark.parametrize("fault", [lambda at: at[:1], lambda at: at[:, :1] + np.arange(5)])
def test_positions_need_not_count_up_alike_in_every_row(fault):
    model = Model(lambda m, x, at: m.dense(x) + at[..., None].sin(), dense=linear())

    def port(read, _, x, at):
        return dense(x) + jnp.sin(read(at))[..., None]

    compared(model, partial(port, lambda at: at), X, POSITIONS).assert_ok()
    assert_needs("other positions", model, partial(port, fault), X, POSITIONS)


def test_positions_that_fill_their_table_are_varied_within_it():
    def port(rows, _, at):
        return nn.Embed(5, WIDTH)(jnp.broadcast_to(at[:rows], at.shape))

    model = torch.nn.Embedding(5, WIDTH)
    compared(model, partial(port, 3), POSITIONS).assert_ok()
    assert not compared(model, partial(port, 1), POSITIONS, excuse=["other ids"]).ok


@pytest.mark.parametrize(
    "fault",
    [
        lambda y, keep: (y - y.mean((0, 1))) * keep,
        lambda y, keep: (y - y.mean(1)[:, None]) * keep[0],
    ],
)
def test_a_batch_of_one_hides_no_mixing_of_examples(fault):
    def right(y, keep):
        return (y - y.mean(1)[:, None]) * keep

    def port(finish, _, x, keep):
        return finish(dense(x), keep[..., None])

    model = Model(lambda m, x, keep: right(m.dense(x), keep[..., None]), dense=linear())
    inputs = X[:1], np.ones((1, 5), bool)
    compared(model, partial(port, right), *inputs).assert_ok()
    assert_needs("a larger batch", model, partial(port, fault), *inputs)


def test_a_batch_of_one_may_be_squeezed():
    model = Model(lambda m, x: m.dense(x).squeeze(), dense=linear())
    compared(model, lambda _, x: dense(x).squeeze(), X[:1]).assert_ok()


def test_integers_that_no_trial_varies_are_named():
    model = Model(lambda m, x, step: m.dense(x) * step[:, None, None], dense=linear())
    report = compared(model, lambda _, x, t: dense(x) * t[:, None, None], X, np.array([3, 17, 40]))
    assert report.warnings == ["Input 1 was not varied, so it may hide a fault."]


class Moments(NamedTuple):
    mean: object
    spread: object


class ReversedMoments(NamedTuple):
    spread: object
    mean: object


@pytest.mark.parametrize(
    ("theirs", "mine"), [(Moments, dict), (dict, Moments), (Moments, ReversedMoments)]
)
def test_the_fields_of_a_named_tuple_are_paired_by_name(theirs, mine):
    def port(sign, _, x):
        y = sign * dense(x)
        return mine(mean=y, spread=-y)

    model = Model(lambda m, x: theirs(mean=m.dense(x), spread=-m.dense(x)), dense=linear())
    variables = transfer_weights(model, Port(partial(port, 1)), X)
    compare_modules(model, Port(partial(port, 1)), variables, X).assert_ok()
    assert not compare_modules(model, Port(partial(port, -1)), variables, X).ok


@pytest.mark.parametrize(
    ("layer", "shape", "trial"),
    [
        (torch.nn.Conv2d, (2, 3, 7, 9), "other image sizes"),
        (torch.nn.Conv2d, (2, 7, 9, 3), "other image sizes"),
        (torch.nn.Conv1d, (2, 3, 7), "other lengths"),
    ],
)
def test_an_odd_size_does_not_hide_same_padding_at_a_stride(layer, shape, trial):
    def port(padding, _, x):
        return nn.Conv(4, (3,) * (x.ndim - 2), 2, padding)(x)

    model, x = layer(3, 4, 3, 2, 1), np.random.default_rng(0).standard_normal(shape, np.float32)
    report = compared(model, partial(port, 1), x)
    assert report.ok and not report.warnings
    assert_needs(trial, model, partial(port, "SAME"), x)


ALIKE = np.tile(np.arange(5) < 3, (3, 1))


@pytest.mark.parametrize(
    ("padding", "to_mask"),
    [
        (ALIKE, lambda keep: keep),
        (ALIKE[:, ::-1].copy(), lambda keep: keep),
        (7 * ALIKE, lambda ids: ids != 0),
    ],
)
def test_rows_that_are_padded_alike_do_not_hide_a_mask_of_the_first_row(padding, to_mask):
    def port(rows, _, x, padding):
        return dense(x) * to_mask(padding)[:rows, :, None]

    model = Model(lambda m, x, padding: m.dense(x) * to_mask(padding)[..., None], dense=linear())
    assert compared(model, partial(port, 3), X, padding).ok
    assert_needs("unequal padding", model, partial(port, 1), X, padding)


def test_equal_lengths_that_are_not_full_are_made_unequal():
    model = Model(lambda m, x, n: m.dense(x)[torch.arange(len(x)), n - 1], dense=linear())
    assert_needs("other lengths", model, lambda _, x, n: dense(x)[:, n[0] - 1], X, np.full(3, 4))


@pytest.mark.parametrize(
    "pack", [lambda a, b: (a, b), lambda a, b: {"a": a, "b": b}, lambda a, b: [{"y": a}, {"y": b}]]
)
def test_outputs_under_a_renamed_key_keep_their_places(pack):
    def port(sign, _, x):
        y = sign * dense(x)
        return {"states": pack(y, -y)}

    model = Model(lambda m, x: {"hidden": pack(m.dense(x), -m.dense(x))}, dense=linear())
    variables = transfer_weights(model, Port(partial(port, 1)), X)
    compare_modules(model, Port(partial(port, 1)), variables, X).assert_ok()
    assert not compare_modules(model, Port(partial(port, -1)), variables, X).ok


def test_the_slope_at_exactly_zero_is_not_held_against_a_port():
    def forward(m, ids):
        return torch.nn.functional.leaky_relu(m.dense(m.table(ids)), 0.1).sum(1)

    def port(finish, _, ids):
        return finish(nn.leaky_relu(dense(nn.Embed(VOCAB, WIDTH)(ids)), 0.1).sum(1))

    model = Model(forward, table=torch.nn.Embedding(VOCAB, WIDTH, 0), dense=linear())
    torch.nn.init.zeros_(model.dense.bias)
    report = compared(model, partial(port, lambda y: y), IDS * ALIKE)
    assert report.ok and "exactly 0" in report.summary()
    halved = partial(port, lambda y: (y + jax.lax.stop_gradient(y)) / 2)
    assert not compared(model, halved, IDS * ALIKE).ok


@pytest.mark.parametrize("by_name", [False, True])
def test_a_plain_number_among_the_arguments_is_varied(by_name):
    class Cooled(torch.nn.Linear):
        def forward(self, x, temperature):
            return super().forward(x) / temperature

    def apply(use, params, x, temperature):
        return use(x @ params["weight"].T + params["bias"], temperature)

    model = Cooled(WIDTH, 3)
    params = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    args, kwargs = ((X,), {"temperature": 1.0}) if by_name else ((X, 1.0), {})
    compare_modules(model, partial(apply, jnp.divide), params, *args, **kwargs).assert_ok()
    report = compare_modules(model, partial(apply, jnp.multiply), params, *args, **kwargs)
    assert not report.ok and "add 'other numbers' to `excuse`" in report.summary()


def test_a_guard_against_a_row_of_padding_alone_must_be_ported():
    def forward(m, x, keep):
        return (m.dense(x) * keep[..., None]).sum(1) / keep.sum(1, keepdim=True).clamp(min=1)

    def port(least, _, x, keep):
        return (dense(x) * keep[..., None]).sum(1) / keep.sum(1, keepdims=True).clip(least)

    model = Model(forward, dense=linear())
    compared(model, partial(port, 1), X, ~PADDING).assert_ok()
    assert_needs("an empty row", model, partial(port, 0), X, ~PADDING)


@pytest.mark.parametrize("bound", [30, 100.0, 5e4])
def test_a_clamp_that_only_extreme_values_reach_must_be_on_both_sides(bound):
    def model(finish):
        return Model(lambda m, x: finish(m.dense(x.tanh())), dense=linear())

    def port(finish, _, x):
        return finish(dense(jnp.tanh(x)))

    def clip(y):
        return y.clip(-bound, bound)

    def by_where(y):
        return jnp.where(abs(y) > bound, bound * jnp.sign(y), y)

    compared(model(clip), partial(port, clip), X).assert_ok()
    compared(model(clip), partial(port, by_where), X).assert_ok()
    assert_needs("extreme values", model(clip), partial(port, lambda y: y), X)
    assert_needs("extreme values", model(lambda y: y), partial(port, clip), X)


@pytest.mark.parametrize("hidden", [np.zeros((1, 5), bool), np.zeros((3, 5), bool), ~ALIKE])
@pytest.mark.parametrize("ahead", [0, 1000])
@pytest.mark.filterwarnings("ignore:no pairing")
def test_a_query_by_key_mask_of_the_port_is_padded_with_pytorchs(hidden, ahead):
    def forward(m, x, hide):
        return m.mix(x, x, x, hide, False, torch.tensor(~in_reach(x.shape[1])))[0]

    def in_reach(length):
        return np.tri(length, k=ahead, dtype=bool)

    def passes(use):
        port = Port(lambda _, x, keep: nn.MultiHeadAttention(2)(x, mask=use(keep)))
        variables = transfer_weights(model, port, x, hidden, **own)
        return compare_modules(model, port, variables, x, hidden, **own, diagnose=False).ok

    model, x = Model(forward, mix=attention()), X[: len(hidden)]
    own = {"flax_inputs": (x, in_reach(5) & ~hidden[:, None, None])}
    assert passes(lambda keep: keep)
    assert not passes(lambda keep: in_reach(keep.shape[-1]))
    assert not passes(lambda keep: keep[:1])


def test_a_mask_that_hides_nothing_and_that_only_pytorch_takes_fails_unless_it_is_excused():
    model = Model(lambda m, x, hide: m.mix(x, x, x, hide)[0], mix=attention())
    port, inputs, own = nn.MultiHeadAttention(2), (X, np.zeros((3, 5), bool)), {"flax_inputs": (X,)}
    compare = partial(compare_modules, model, port, transfer_weights(model, port, *inputs, **own))
    assert "add 'input 1' to `excuse`" in compare(*inputs, **own).summary()
    assert compare(*inputs, **own, excuse=["input 1"]).ok


def test_random_weights_that_pytorch_refuses_fail_unless_they_are_excused():
    def forward(m, x):
        assert m.dense.weight.square().mean() < 0.04
        return m.dense(x)

    model = Model(forward, dense=linear())
    report = compared(model, lambda _, x: dense(x), X)
    assert not report.ok and "add 'larger' to `excuse`" in report.summary()
    assert compared(model, lambda _, x: dense(x), X, excuse=["larger"]).ok


def test_a_model_that_refuses_random_inputs_still_gets_random_weights():
    def forward(m, x):
        assert x.abs().max() <= 1
        return m.norm(x)

    model, x = Model(forward, norm=torch.nn.LayerNorm(WIDTH, 1e-6)), np.tanh(X)
    report = compared(model, lambda _, x: nn.LayerNorm()(x), x)
    assert report.ok

    def port(self, x):
        scale, bias = (self.param(name, nn.initializers.ones, WIDTH) for name in ("scale", "bias"))
        return (jax.nn.standardize(x, epsilon=1e-6) + bias) * scale

    assert not compared(model, port, x, excuse=["smaller"]).ok


def test_gradients_that_only_the_port_has_fail_unless_they_are_excused():
    model = Model(lambda m, x: m.dense(x).detach(), dense=linear())
    assert "add 'gradients' to `excuse`" in compared(model, lambda _, x: dense(x), X).summary()
    assert compared(model, lambda _, x: dense(x), X, excuse=["gradients"]).ok
    assert compared(model, lambda _, x: dense(x), X, gradients=False).ok
    assert compared(model, lambda _, x: jax.lax.stop_gradient(dense(x)), X).ok


def test_a_causal_mask_for_each_example_is_given_some_padding():
    def port(read, _, x, keep):
        return nn.softmax(jnp.where(read(keep), dense(x) @ x.mT, -1e9)) @ x

    def forward(m, x, keep):
        return (m.dense(x) @ x.mT).masked_fill(~keep, -1e9).softmax(-1) @ x

    model, keep = Model(forward, dense=linear()), np.tile(np.tri(5, dtype=bool), (3, 1, 1))
    compared(model, partial(port, lambda keep: keep), X, keep).assert_ok()
    assert_needs("left padding", model, partial(port, lambda k: np.tri(k.shape[1]) > 0), X, keep)


def test_labels_of_zero_that_only_pytorch_takes_are_no_mask():
    model = Model(lambda m, x, y: x + m.table(y), table=torch.nn.Embedding(2, WIDTH))
    port = Port(lambda _, x: x + nn.Embed(2, WIDTH)(jnp.zeros(x.shape[:2], int)))
    inputs, own = (X, np.zeros((3, 5), int)), {"flax_inputs": (X,)}
    variables = transfer_weights(model, port, *inputs, **own)
    assert compare_modules(model, port, variables, *inputs, **own).ok


def test_a_model_that_overflows_on_large_weights_gets_smaller_ones():
    def forward(m, x):
        for _ in range(3):
            x = x * m.dense(x).exp()
        return x.sum()

    def port(_, x):
        layer = nn.Dense(WIDTH)
        for _ in range(3):
            x = x * jnp.exp(layer(x))
        return x.sum()

    assert compared(Model(forward, dense=linear()), port, X / 10).ok


@pytest.mark.parametrize("width", [3, 4, 5, 6])
def test_a_clamp_on_one_weight_is_reached_whichever_sign_it_draws(width):
    model = Model(lambda m, x: m.dense(x) * m.scale.exp().clamp(max=100), dense=linear(width))
    model.scale = torch.nn.Parameter(torch.tensor(0.1))

    def port(self, x):
        return nn.Dense(width)(x) * jnp.exp(self.param("scale", nn.initializers.ones, ()))

    assert not compared(model, port, X, diagnose=False).ok

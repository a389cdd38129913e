"""Faults that the given weights or inputs hide must fail, and unusual right ports must pass."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional as F

from flax_transformer import InputError
from flax_transformer.parity import compare_modules, transfer_weights
from tests.porting.originals import IDS, MEMORY, PADDING, VOCAB, WIDTH, Encoder, X
from tests.porting.ports import ScannedEncoder, with_nnx
from tests.porting.test_dropout import trained


class Model(torch.nn.ModuleDict):
    """Some new layers, and a function of them and the inputs."""

    def __init__(self, function, **layers):
        super().__init__(layers)
        self.function = function

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Port(nn.Module):
    function: object

    @nn.compact
    def __call__(self, *inputs):
        return self.function(self, *inputs)


def compared(model, function, *inputs, **settings):
    port = Port(function)
    variables = transfer_weights(model, port, *inputs)
    return compare_modules(model, port, variables, *inputs, **settings)


def linear(outputs=WIDTH):
    return torch.nn.Linear(WIDTH, outputs)


def attention():
    return torch.nn.MultiheadAttention(WIDTH, 2, batch_first=True)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_half_precision_loosens_nothing(stored):
    model = torch.nn.Sequential(linear(), torch.nn.GELU("tanh"), linear(4)).to(stored)
    dense = partial(nn.Dense, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)

    def port(activation, _, x):
        return dense(4)(activation(dense(WIDTH)(x.astype(jnp.bfloat16))))

    compared(model, partial(port, nn.gelu), X).assert_ok()
    cause = compared(model, partial(port, nn.silu), X).first_difference.cause
    assert cause == "the activation is silu in the port but gelu (tanh form) in PyTorch"
    assert nn.gelu(jnp.asarray(X).astype(jnp.bfloat16)).dtype == jnp.bfloat16


@pytest.mark.parametrize(
    "fault",
    [lambda h, g, b: (h + b) * g, lambda h, g, b: h * g + b[::-1], lambda h, g, b: h * g - b],
)
def test_a_new_norms_ones_and_zeros_hide_nothing(fault):
    def port(finish, self, x):
        g, b = (self.param(name, nn.initializers.ones, WIDTH) for name in ("scale", "bias"))
        return nn.Dense(3)(finish(jax.nn.standardize(x, epsilon=1e-5), g, b))

    model = torch.nn.Sequential(torch.nn.LayerNorm(WIDTH), linear(3))
    compared(model, partial(port, lambda h, g, b: h * g + b), X).assert_ok()
    assert not compared(model, partial(port, fault), X).ok


def test_a_clamp_that_small_activations_never_reach_is_checked():
    model = torch.nn.Sequential(linear(), torch.nn.ReLU6(), linear(3))
    report = compared(model, lambda _, x: nn.Dense(3)(nn.relu(nn.Dense(WIDTH)(x))), X)
    assert report.first_difference.name == "1"
    assert "larger ones show it" in report.first_difference.detail


def test_two_new_norms_that_are_exchanged_fail_by_their_names():
    norms = {name: torch.nn.LayerNorm(WIDTH, 1e-6) for name in ("first", "second")}
    model = Model(lambda m, x: m.second(m.first(x).tanh()), **norms)

    def port(names, _, x):
        return nn.LayerNorm(name=names[1])(nn.tanh(nn.LayerNorm(name=names[0])(x)))

    compared(model, partial(port, ["first", "second"]), X).assert_ok()
    assert not compared(model, partial(port, ["second", "first"]), X).ok


def test_a_mask_that_hides_nothing_is_given_some_padding():
    model = Model(lambda m, x, keep: m.mix(x, x, x, keep == 0)[0], mix=attention())
    keep = np.ones((3, 5), int)

    def right(_, x, keep):
        return nn.MultiHeadAttention(2)(x, mask=nn.make_attention_mask(keep, keep))

    report = compared(model, right, X, keep)
    assert report.ok and "Padded positions of output were left out." in report.notes
    report = compared(model, lambda _, x, keep: nn.MultiHeadAttention(2)(x), X, keep)
    assert "namely the padding" in report.first_difference.cause


def test_masks_of_opposite_polarity_are_padded_alike():
    model = Model(lambda m, x, hide: m.mix(x, x, x, hide)[0], mix=attention())
    keep = np.ones((3, 1, 1, 5), bool)
    for is_used in (True, False):
        port = Port(
            lambda _, x, keep, on=is_used: nn.MultiHeadAttention(2)(x, mask=keep | (not on))
        )
        inputs, own = (X, np.zeros((3, 5), bool)), {"flax_inputs": (X, keep)}
        variables = transfer_weights(model, port, *inputs, **own)
        assert compare_modules(model, port, variables, *inputs, **own).ok == is_used


def test_ids_with_no_padding_are_given_some():
    def forward(m, ids):
        return (m.table(ids) * (ids != 0)[..., None]).sum(1)

    model = Model(forward, table=torch.nn.Embedding(VOCAB, WIDTH))
    assert not compared(model, lambda _, ids: nn.Embed(VOCAB, WIDTH)(ids).sum(1), IDS.clip(1)).ok


def test_the_sources_padding_excuses_no_query_of_a_target_of_its_length():
    model = Model(lambda m, x, y, hide: x + m.mix(x, y, y, hide)[0], mix=attention())

    def port(queries, _, x, y, hide):
        return x + nn.MultiHeadAttention(2)(x, y, mask=nn.make_attention_mask(queries(hide), ~hide))

    compared(model, partial(port, jnp.ones_like), X, MEMORY, PADDING).assert_ok()
    assert not compared(model, partial(port, jnp.invert), X, MEMORY, PADDING).ok


def test_padding_that_reaches_a_mean_is_not_excused():
    model = Model(lambda m, x, hide: m.mix(x, x, x, hide)[0].mean(1)[:, :5], mix=attention())

    def port(_, x, hide):
        return nn.MultiHeadAttention(2)(x, mask=nn.make_attention_mask(~hide, ~hide)).mean(1)[:, :5]

    assert not compared(model, port, X, PADDING).ok


def test_an_output_of_the_port_alone_fails_unless_it_is_excused():
    model = Model(lambda m, x: {"all": m.dense(x), "pooled": m.dense(x).mean(1)}, dense=linear(7))

    def port(_, x):
        hidden = nn.Dense(7)(x)
        return hidden, hidden.mean(0)

    assert "add 'output[1]' to `excuse`" in compared(model, port, X).summary()
    report = compared(model, port, X, excuse=["output[1]"])
    assert report.ok and "Only PyTorch returns: output['pooled']." in report.summary()
    fields = report.to_dict()
    assert "output[1] was excused" in fields["notes"][0] and fields["summary"] == report.summary()
    with pytest.raises(InputError, match="list of names"):
        compared(model, port, X, excuse="output[1]")


def test_an_excuse_does_not_cover_a_difference():
    assert not compared(linear(), lambda _, x: 1.01 * nn.Dense(WIDTH)(x), X, excuse=["output"]).ok


def test_a_weight_that_pytorch_lacks_fails_unless_it_is_excused():
    model, port = torch.nn.Linear(WIDTH, 7, bias=False), nn.Dense(7)
    variables = transfer_weights(model, port, X, mapping={"bias": None})
    assert "add 'params.bias' to `excuse`" in compare_modules(model, port, variables, X).summary()
    compare_modules(model, port, variables, X, excuse=["bias"]).assert_ok()


@pytest.mark.parametrize("names", [("q_proj", "k_proj"), ("query", "key"), ("wq", "wk")])
def test_exchanged_queries_and_keys_stop_the_transfer(names):
    model = Model(
        lambda m, x: (m.q_proj(x) @ m.k_proj(x).mT).softmax(-1) @ m.v_proj(x),
        **{name: linear() for name in ("q_proj", "k_proj", "v_proj")},
    )

    def function(_, x):
        q, k, v = (nn.Dense(WIDTH, name=name)(x) for name in (*names, "v"))
        return nn.softmax(k @ q.mT) @ v

    with pytest.raises(InputError, match=r"names and the values disagree.*mapping="):
        transfer_weights(model, Port(function), X)
    variables = transfer_weights(model, Port(function), X, mapping={names[0]: "q_proj"})
    cause = compare_modules(model, Port(function), variables, X).first_difference.cause
    assert cause == "the port exchanges the output of q_proj and the output of k_proj"


def test_exchanged_layers_stop_the_transfer_and_renumbered_ones_do_not():
    def port(numbers, _, x):
        for number in numbers:
            x = nn.tanh(nn.Dense(WIDTH, name=f"layers_{number}")(x))
        return x

    layers = torch.nn.Sequential(
        *(layer for _ in range(3) for layer in (linear(), torch.nn.Tanh()))
    )
    model = Model(lambda m, x: m.layers(x), layers=layers)
    compared(model, partial(port, [0, 1, 2]), X).assert_ok()
    with pytest.raises(InputError, match="names and the values disagree"):
        compared(model, partial(port, [2, 0, 4]), X)


def test_new_copies_of_one_layer_pass_against_a_scan():
    model, port = Encoder().eval().bfloat16(), ScannedEncoder()
    compare_modules(model, port, transfer_weights(model, port, X, PADDING), X, PADDING).assert_ok()


def test_a_model_from_torch_export_is_checked():
    layers = linear(), torch.nn.LayerNorm(WIDTH), torch.nn.GELU(), linear(3)
    model = torch.export.export(torch.nn.Sequential(*layers), (torch.tensor(X),)).module()

    def port(approximate, _, x):
        return nn.Dense(3)(nn.gelu(nn.LayerNorm(1e-5)(nn.Dense(WIDTH)(x)), approximate))

    compared(model, partial(port, False), X).assert_ok()
    assert not compared(model, partial(port, True), X).ok


def test_a_model_that_casts_to_float32_and_keeps_tensors_of_its_own_passes_unchanged():
    table = torch.randn(WIDTH, WIDTH)

    def forward(m, x):
        m.last = m.norm(F.softmax(x.float() @ table, -1, dtype=torch.float32).to(x.dtype))
        return m.last + torch.finfo(x.dtype).eps * 1e6

    def port(_, x):
        epsilon = jnp.finfo(x.dtype).eps
        return nn.RMSNorm(epsilon)(nn.softmax(x @ table.numpy())) + epsilon * 1e6

    model = Model(forward, norm=torch.nn.RMSNorm(WIDTH))
    compared(model, port, X).assert_ok()
    assert not hasattr(model, "last") and torch.get_default_dtype() == torch.float32


def test_a_port_with_no_gradient_can_still_have_its_outputs_compared():
    def port(_, x):
        return jax.lax.while_loop(
            lambda s: s[0] < 2, lambda s: (s[0] + 1, 2 * s[1]), (0, nn.Dense(7)(x))
        )[1]

    model = Model(lambda m, x: 4 * m.dense(x), dense=linear(7))
    compared(model, port, X, gradients=False).assert_ok()
    with pytest.raises(InputError, match="gradients=False"):
        compared(model, port, X)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey, "Rngs"])
def test_a_random_key_may_be_an_argument(make_key):
    ports = with_nnx()
    port, key = ports.KeyedDropout(), ports.nnx.Rngs(1) if make_key == "Rngs" else make_key(1)
    model, own = (
        torch.nn.Sequential(linear(3), torch.nn.Dropout(0.3)),
        {"flax_kwargs": {"rngs": key}},
    )
    state = transfer_weights(model, port, X, **own)
    compare_modules(model, port, state, X, **own).assert_ok()
    trained(model, port, state, **own).assert_ok()


def dense(x):
    return nn.Dense(WIDTH)(x)


ZEROS = np.zeros_like(X)
HIDDEN_FAULTS = {
    "equal inputs": (lambda y, h, c: y * h + c, lambda y, h, c: y * c + h, (X, ZEROS, ZEROS)),
    "zeros that are no mask": (lambda y, b: y + b, lambda y, b: y + 2 * b, (X, ZEROS)),
    "a positive input": (lambda y, z: y + z.relu(), lambda y, z: y + z, (X, np.abs(MEMORY))),
    "outputs in another order": (lambda y: (y, -y, y[0]), lambda y: (-y, y), (X,)),
    "the second output alone": (lambda y: (y.softmax(-1), y), lambda y: y, (X,)),
    "a number for an output": (lambda y: (y, y.mean()), lambda y: (y, 0.0), (X,)),
}


@pytest.mark.parametrize("name", HIDDEN_FAULTS)
def test_a_fault_that_the_example_hides_fails(name):
    theirs, mine, inputs = HIDDEN_FAULTS[name]
    model = Model(lambda m, x, *rest: theirs(m.dense(x), *rest), dense=linear())
    assert not compared(model, lambda _, x, *rest: mine(dense(x), *rest), *inputs).ok


def test_an_input_that_must_stay_positive_does_and_one_that_cannot_vary_is_named():
    model = Model(lambda m, x, offset: m.dense(x.log()) + offset, dense=linear())
    report = compared(model, lambda _, x, __: dense(jnp.log(x)), np.abs(X), np.array(0))
    assert report.ok and report.warnings == ["Input 1 was not varied, so it may hide a fault."]

"""Models in which a wrong pairing, place or cause comes close to the right one."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from flax_transformer import InputError
from flax_transformer.parity import compare_modules, transfer_weights
from tests.porting.originals import IDS, IMAGES, PADDING, WIDTH, X, prepared


def compared(original, port, *inputs):
    variables = transfer_weights(prepared(original), port, *inputs)
    return compare_modules(original, port, variables, *inputs)


def test_a_tied_table_is_not_given_to_another_layer_of_its_shape():
    class Original(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens = torch.nn.Embedding(WIDTH, WIDTH)
            self.head = torch.nn.Linear(WIDTH, WIDTH, bias=False)
            self.head.weight = self.tokens.weight
            self.pooler = torch.nn.Linear(WIDTH, WIDTH, bias=False)

        def forward(self, ids):
            x = self.tokens(ids)
            return self.head(x), self.pooler(x[:, 0])

    class Port(nn.Module):
        @nn.compact
        def __call__(self, ids):
            tokens = nn.Embed(WIDTH, WIDTH)
            x = tokens(ids)
            return tokens.attend(x), nn.Dense(WIDTH, use_bias=False)(x[:, 0])

    compared(Original(), Port(), IDS).assert_ok()


class GroupedQueries(torch.nn.Module):
    """Two query heads share one key and value, all from one matrix. The mask is added."""

    def __init__(self):
        super().__init__()
        self.qkv = torch.nn.Linear(WIDTH, 2 * WIDTH)
        self.out = torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, x, padding):
        q, k, v = self.qkv(x).split([WIDTH, WIDTH // 2, WIDTH // 2], -1)
        bias = padding[:, None].float() * -1e4
        heads = [(head @ k.mT + bias).softmax(-1) @ v for head in q.chunk(2, -1)]
        return self.out(torch.cat(heads, -1))


class GroupedPort(nn.Module):
    fault: str = ""

    @nn.compact
    def __call__(self, x, padding):
        v, k, q = (nn.Dense(width)(x) for width in (WIDTH // 2, WIDTH // 2, WIDTH))
        v = jnp.roll(v, 1, axis=1) if self.fault == "shift" else v
        first, second = (head @ k.mT for head in jnp.split(q, 2, -1))
        bias = padding[:, None] * -1e4
        scores = [first + bias, second if self.fault == "no mask" else second + bias]
        return nn.Dense(WIDTH)(jnp.concatenate([nn.softmax(s) @ v for s in scores], -1))


def test_an_unknown_fault_leaves_no_part_of_a_fused_matrix_unused():
    compared(GroupedQueries(), GroupedPort(), X, PADDING).assert_ok()
    first = compared(GroupedQueries(), GroupedPort("shift"), X, PADDING).first_difference
    assert first.name == "out" and "in another order along axis 1" in first.cause


class Sum(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(WIDTH, 7), torch.nn.Linear(WIDTH, 7)

    def forward(self, x):
        return self.first(x).tanh() + self.second(x)


class ProductPort(nn.Module):
    names: tuple = (None, None)

    @nn.compact
    def __call__(self, x):
        return nn.Dense(7, name=self.names[0])(x) * nn.Dense(7, name=self.names[1])(x)


@pytest.mark.filterwarnings("error::UserWarning")
def test_where_values_cannot_decide_names_do_or_else_the_guess_is_reported():
    original = prepared(Sum())
    with pytest.warns(UserWarning, match="the likeliest was taken.*Dense_0.kernel = first.weight"):
        transfer_weights(original, ProductPort(), X)
    params = transfer_weights(original, ProductPort(("second", "first")), X)["params"]
    np.testing.assert_array_equal(params["second"]["bias"], original.second.bias.detach())


def test_a_missing_additive_mask_is_named():
    first = compared(GroupedQueries(), GroupedPort("no mask"), X, PADDING).first_difference
    assert first.name == "out"
    assert "mask is missing" in first.cause


def test_the_epsilon_named_is_the_one_that_fits_best():
    original = torch.nn.Sequential(torch.nn.LayerNorm(WIDTH), torch.nn.LayerNorm(WIDTH, eps=1e-12))
    port = nn.Sequential([nn.LayerNorm(1e-6), nn.LayerNorm(1e-12)])
    assert "epsilon is 1e-06 in the port" in compared(original, port, X).first_difference.cause


def test_dropout_at_the_end_of_a_container_is_the_place():
    block = torch.nn.Sequential(torch.nn.Linear(WIDTH, 7), torch.nn.Dropout(0.2))
    original = torch.nn.Sequential(block, torch.nn.Linear(7, 4))
    port = nn.Sequential([nn.Dense(7), nn.Dropout(0.2, deterministic=False), nn.Dense(4)])
    assert compared(original, port, X).first_difference.name == "0.1"


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_output_of_zeros_raises_no_warning():
    original = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(WIDTH, 4))
    compared(original, nn.Sequential([nn.relu, nn.Dense(4)]), -np.abs(X)).assert_ok()


def test_statistics_that_were_not_copied_are_named():
    original, port = prepared(torch.nn.BatchNorm1d(WIDTH)), nn.BatchNorm(use_running_average=True)
    variables = transfer_weights(original, port, X[0])
    variables["batch_stats"]["var"] = np.full(WIDTH, 2, np.float32)
    assert "values of running_var" in compare_modules(original, port, variables, X[0]).summary()


class Gated(torch.nn.Module):
    """Its norm is new: it multiplies by `offset + weight`, which is 1."""

    def __init__(self, names=("gate", "up"), offset=1):
        super().__init__()
        self.norm, self.names = NewNorm(offset), names
        for name in names:
            self.add_module(name, torch.nn.Linear(WIDTH, 7, bias=False))

    def forward(self, x):
        x = self.norm(x)
        gate, up = (self.get_submodule(name)(x) for name in self.names)
        return gate.tanh() * up


class NewNorm(torch.nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.offset, self.weight = offset, torch.nn.Parameter(torch.full([WIDTH], 1.0 - offset))

    def forward(self, x):
        return x * x.square().mean(-1, keepdim=True).rsqrt() * (self.offset + self.weight)


class GatedPort(nn.Module):
    names: tuple = ("gate", "up")
    offset: int = 1

    @nn.compact
    def __call__(self, x):
        gain = self.offset + self.param("gain", nn.initializers.zeros, (WIDTH,))
        x = x / jnp.sqrt((x**2).mean(-1, keepdims=True)) * gain
        gate, up = (nn.Dense(7, use_bias=False, name=name)(x) for name in self.names)
        return jnp.tanh(gate) * up


@pytest.mark.parametrize("names", [("gate", "up"), ("w1", "w2")])
def test_names_that_the_values_contradict_stop_the_transfer_until_a_mapping_decides(names):
    original, port = prepared(Gated(names)), GatedPort(names[::-1])
    with pytest.raises(InputError, match="names and the values disagree"):
        transfer_weights(original, port, X)
    variables = transfer_weights(original, port, X, mapping=dict([names, names[::-1]]))
    compare_modules(original, port, variables, X).assert_ok()


@pytest.mark.parametrize(("offset", "words"), [(1, "add of norm.weight by 1"), (0, "plus 1")])
def test_one_plus_w_against_w_is_placed_at_the_norm(offset, words):
    original, port = Gated(offset=offset), GatedPort(offset=1 - offset)
    first = compared(original, port, X).first_difference
    assert first.name == "norm" and words in first.cause
    new = Gated(offset=offset)
    assert not compare_modules(new, port, transfer_weights(new, port, X), X).ok


@pytest.mark.parametrize(("groups", "slope", "name"), [(4, 0.2, "1"), (2, 0.01, "2")])
def test_a_wrong_setting_is_placed_at_its_layer(groups, slope, name):
    layers = torch.nn.Conv2d(3, 8, 1), torch.nn.GroupNorm(2, 8, 1e-6), torch.nn.LeakyReLU(0.2)
    port = nn.Sequential(
        [nn.Conv(8, (1, 1)), nn.GroupNorm(groups), lambda x: nn.leaky_relu(x, slope)]
    )
    assert compared(torch.nn.Sequential(*layers), port, IMAGES).first_difference.name == name

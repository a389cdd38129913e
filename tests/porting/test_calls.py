"""What the two functions promise whatever the model: errors, mappings, and no side effects."""

import copy
import re
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.extend.core import Primitive

from flax_transformer import InputError, parity
from flax_transformer.parity import compare_modules, transfer_weights
from tests.porting import originals, ports
from tests.porting.originals import IMAGES, WIDTH, X, prepared


def test_modules_in_training_mode_pass_and_are_left_as_they_were():
    original, port = prepared(originals.ConvNet()).train(), ports.with_nnx().ConvNet()
    nnx = ports.with_nnx().nnx
    original.bn.eval()
    before = copy.deepcopy(original.state_dict())
    port_before = [np.array(leaf) for leaf in jax.tree.leaves(nnx.state(port))]

    state = transfer_weights(original, port, IMAGES)
    compare_modules(original, port, state, IMAGES).assert_ok()

    assert original.training and original.stem[1].training and not original.bn.training
    assert all(torch.equal(before[name], t) for name, t in original.state_dict().items())
    assert all(parameter.grad is None for parameter in original.parameters())
    assert all(map(np.array_equal, port_before, jax.tree.leaves(nnx.state(port))))
    assert not compare_modules(original, port, None, IMAGES).ok


def test_batch_statistics_on_both_sides_pass_with_inputs_given_channels_last():
    original, port = prepared(originals.ConvNet()).train(), ports.ConvNet()
    mean = original.bn.running_mean.clone()
    images, settings = np.moveaxis(IMAGES, 1, -1), {"flax_kwargs": {"train": True}}
    variables = transfer_weights(original, port, images, **settings)
    compare_modules(original, port, variables, images, **settings).assert_ok()
    assert torch.equal(original.bn.running_mean, mean)


def test_the_variables_do_not_share_memory_with_pytorch():
    original = torch.nn.LayerNorm(WIDTH)
    variables = transfer_weights(original, nn.LayerNorm(), X)
    original.weight.data += 1
    np.testing.assert_array_equal(variables["params"]["scale"], np.ones(WIDTH))
    difference = compare_modules(torch.nn.LayerNorm(WIDTH), nn.LayerNorm(), variables, X)
    assert "epsilon" in difference.first_difference.cause


def test_a_tensor_without_a_partner_is_an_error_that_names_it():
    with pytest.raises(InputError, match=r"fills params\.Conv_0\.bias \[4\]\nCheck"):
        transfer_weights(originals.ConvNet(), ports.ConvNet("bias"), IMAGES)
    with pytest.raises(InputError, match=r"nothing in Flax takes bias \[7\]"):
        transfer_weights(torch.nn.Linear(WIDTH, 7), nn.Dense(7, use_bias=False), X)


class Decay(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.log_rate = torch.nn.Parameter(torch.linspace(-1, 1, WIDTH))
        self.first, self.second = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, WIDTH)
        self.spare = torch.nn.Linear(2, 2)
        self.register_buffer("offsets", torch.arange(WIDTH) / 10)

    def forward(self, x):
        return (self.first(x) + self.second(x)) * self.log_rate.exp() + self.offsets


class DecayPort(nn.Module):
    @nn.compact
    def __call__(self, x):
        rate = self.param("rate", nn.initializers.ones, (WIDTH,))
        return (nn.Dense(WIDTH)(x) + nn.Dense(WIDTH)(x)) * rate + jnp.arange(WIDTH) / 10


def test_a_mapping_converts_pins_and_leaves_out():
    original = Decay()
    mapping = {"rate": lambda t: np.exp(t["log_rate"]), "Dense_0": "second", "spare": None}
    with pytest.warns(UserWarning, match="buffers were not copied.*offsets"):
        variables = transfer_weights(original, DecayPort(), X, mapping=mapping)
    kernel = variables["params"]["Dense_0"]["kernel"]
    np.testing.assert_array_equal(kernel, original.second.weight.detach().T)
    report = compare_modules(original, DecayPort(), variables, X)
    report.assert_ok()
    assert "gradient" in [
        check.what for check in report.checks if check.name == "log_rate after exp"
    ]


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({}, r"spare\.weight \[2, 2\] \(which these inputs do not reach\)"),
        ({"rat": "log_rate"}, r"'rat', which the Flax module lacks.*params\.rate"),
        ({"rate": "lograte"}, "'lograte', which the PyTorch module lacks.*log_rate"),
        ({"rate": np.ones(3)}, r"needs an array \[12\], but got \[3\]"),
    ],
)
def test_a_bad_mapping_says_what_is_wrong(mapping, message):
    with pytest.raises(InputError, match=message):
        transfer_weights(Decay(), DecayPort(), X, mapping=mapping)


def test_bad_arguments_say_what_to_pass():
    original, port = torch.nn.Linear(WIDTH, 7), nn.Dense(7)
    with pytest.raises(InputError, match="PyTorch module first"):
        transfer_weights(port, original, X)
    with pytest.raises(InputError, match="instance of a Linen or NNX module"):
        transfer_weights(original, nn.Dense, X)
    with pytest.raises(InputError, match="third argument"):
        compare_modules(original, port, X, X)
    with pytest.raises(InputError, match="PyTorch module fails on these inputs"):
        transfer_weights(original, port, X[..., :4])
    with pytest.raises(InputError, match=r"Flax module fails.*flax_kwargs"):
        transfer_weights(original, port, X, flax_kwargs={"size": 1})


def test_an_output_in_the_wrong_order_fails_though_its_values_are_right():
    original = torch.nn.Linear(WIDTH, 7)
    port = nn.Sequential([nn.Dense(7), lambda y: y[..., ::-1]])
    variables = transfer_weights(original, port, X)
    assert compare_modules(original, port, variables, X).first_difference.name == "(model)"


def test_a_linen_port_does_not_import_nnx(monkeypatch):
    for path in Path(parity.__file__).parent.rglob("*.py"):
        assert not re.search(r"^(import|from) .*\bnnx\b", path.read_text("utf-8"), re.MULTILINE)
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    original, port = torch.nn.Linear(WIDTH, 7), nn.Dense(7)
    compare_modules(original, port, transfer_weights(original, port, X), X).assert_ok()


@pytest.mark.parametrize("primitive", ["scan", "new_call"])
def test_a_jaxpr_in_an_unknown_form_is_refused(primitive):
    odd = Primitive(primitive)
    odd.def_abstract_eval(lambda x, **_: x)
    port = nn.Sequential([nn.Dense(7), lambda y: odd.bind(y, jaxpr=None, length=2)])
    with pytest.raises(InputError, match=f"records {primitive} in a form that cannot be read"):
        transfer_weights(torch.nn.Linear(WIDTH, 7), port, X)

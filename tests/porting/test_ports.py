"""Right ports pass, and each planted fault is found at its place, with its cause."""

from functools import cache, partial

import flax.linen as nn
import jax
import numpy as np
import pytest
import torch

from flax_transformer.parity import compare_modules, transfer_weights
from tests.porting import originals, ports
from tests.porting.originals import IDS, IMAGES, MEMORY, PADDING, X, prepared

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def in_nnx(name, fault=""):
    return getattr(ports.with_nnx(), name)(fault)


fused_original = partial(originals.LanguageModel, fused=True)
PAIRS = {
    "gated": (originals.GatedMLP, ports.GatedMLP, (X,), {}),
    "conv": (originals.ConvNet, ports.ConvNet, (IMAGES,), {}),
    "conv, NNX": (originals.ConvNet, partial(in_nnx, "ConvNet"), (IMAGES,), {}),
    "branches": (originals.Branches, ports.Branches, (X,), {}),
    "encoder": (originals.Encoder, ports.Encoder, (X,), {"padding": PADDING}),
    "scanned": (originals.Encoder, ports.ScannedEncoder, (X,), {"padding": PADDING}),
    "cross, NNX": (originals.CrossAttention, partial(in_nnx, "CrossAttention"), (X, MEMORY), {}),
    "separate": (originals.LanguageModel, ports.LanguageModel, (IDS,), {}),
    "fused in PyTorch": (fused_original, ports.LanguageModel, (IDS,), {}),
    "fused in Flax": (
        originals.LanguageModel,
        partial(ports.LanguageModel, projections="fused"),
        (IDS,),
        {},
    ),
    "fused by head": (
        fused_original,
        partial(ports.LanguageModel, projections="by head"),
        (IDS,),
        {},
    ),
    "patches": (originals.Patches, ports.Patches, (IMAGES,), {}),
}


@cache
def transferred(pair, fault=""):
    make_original, make_port, args, kwargs = PAIRS[pair]
    original, port = prepared(make_original()), make_port(fault=fault)
    return original, port, transfer_weights(original, port, *args, **kwargs)


def compared(pair, fault="", variables=None):
    _, _, args, kwargs = PAIRS[pair]
    original, port, own = transferred(pair, fault)
    return compare_modules(original, port, variables or own, *args, **kwargs)


def weights(variables):
    if not isinstance(variables, dict):
        nnx = ports.with_nnx().nnx
        variables = nnx.filter_state(variables, nnx.Not(nnx.RngState))
    return jax.tree.leaves(variables)


@pytest.mark.parametrize("pair", PAIRS)
def test_transferred_weights_give_the_outputs_of_pytorch(pair):
    _, make_port, args, kwargs = PAIRS[pair]
    original, port, variables = transferred(pair)
    expected = original(*map(torch.tensor, args), **jax.tree.map(torch.tensor, kwargs))
    expected = expected["logits"] if isinstance(expected, dict) else jax.tree.leaves(expected)[0]
    expected = expected.detach().numpy()
    if pair == "conv":
        args = (np.moveaxis(IMAGES, 1, -1), False)
    elif pair == "branches":
        args, expected = (X.swapaxes(1, 2),), expected.swapaxes(1, 2)
    if isinstance(port, nn.Module):
        actual = port.apply(variables, *args, **kwargs)
    else:
        port = make_port()
        ports.with_nnx().nnx.update(port, variables)
        actual = port(*args)
    np.testing.assert_allclose(jax.tree.leaves(actual)[-1], expected, atol=2e-5)


@pytest.mark.parametrize("pair", PAIRS)
def test_a_right_port_passes_with_its_gradients_checked(pair):
    report = compared(pair)
    assert report.ok, report
    checked = [check for check in report.checks if check.what.startswith("gradient")]
    assert len(checked) >= len(list(transferred(pair)[0].parameters()))


def test_an_output_that_one_side_lacks_is_warned_of():
    with pytest.warns(UserWarning, match=r"Only PyTorch returns: output\[1\]"):
        compared("cross, NNX").assert_ok()


FAULTS = [
    ("gated", "epsilon", "norm", "epsilon is 1e-06 in the port but 1e-05"),
    ("gated", "gelu", "act", "GELU's form: the port uses the tanh"),
    ("gated", "activation", "act", "activation is silu in the port but gelu"),
    ("gated", "dropout", "drop", "dropout left on"),
    ("gated", "residual", "mix", "residual connection is missing"),
    ("gated", "stop_gradient", "w1", "stop_gradient in the port (ports.py:"),
    ("conv", "epsilon", "stem.1", "epsilon is 0.001"),
    ("conv", "padding", "down", "convolution padding: the port pads by [(0, 1), (0, 1)]"),
    ("conv", "statistics", "bn", "batch's statistics"),
    ("conv", "pool", "pool", None),
    ("conv, NNX", "statistics", "stem.1", "batch's statistics"),
    ("branches", "padding", "up", None),
    ("encoder", "mask", "stack.layers.1.self_attn", "polarity"),
    ("encoder", "dropout", "stack.layers.1.self_attn", "dropout left on"),
    ("encoder", "gelu", "stack.layers.1.linear2", "GELU's form"),
    ("encoder", "epsilon", "stack.layers.1.norm2", "epsilon is 1e-06"),
    ("scanned", "epsilon", "stack.layers.0.norm2", "epsilon is 1e-06"),
    ("cross, NNX", "dropout", "attention", "dropout left on"),
    ("separate", "scale", "attention.outward", "scores are PyTorch's times 0.7071"),
    ("separate", "mask", "attention.outward", "polarity"),
    ("separate", "no mask", "attention.outward", "mask is missing"),
    ("separate", "variance", "norm", "n - 1"),
    ("fused in PyTorch", "scale", "attention.outward", "attention's scale"),
    ("fused in Flax", "mask", "attention.outward", "polarity"),
    ("fused by head", "scale", "attention.outward", "attention's scale"),
]
# These repeat a quick row on another model.
REPEATS = {("encoder", "gelu"), ("encoder", "epsilon"), ("encoder", "dropout"), ("conv", "epsilon")}
REPEATS |= {("conv, NNX", "statistics"), ("fused in PyTorch", "scale"), ("fused in Flax", "mask")}


@pytest.mark.parametrize(
    ("pair", "fault", "place", "cause"),
    [pytest.param(*row, marks=[pytest.mark.slow] * (row[:2] in REPEATS)) for row in FAULTS],
)
def test_a_fault_is_named_and_does_not_mislead_the_transfer(pair, fault, place, cause):
    right, faulty = (weights(transferred(pair, planted)[2]) for planted in ("", fault))
    assert all(np.array_equal(a, b) for a, b in zip(right, faulty, strict=True))

    report = compared(pair, fault)
    assert not report.ok
    first = report.first_difference
    assert first.name == place, report
    if cause:
        assert cause in (first.cause or ""), report
    else:
        assert first.cause is None
        assert "No known cause" in str(report)


def swap_heads(kernel):
    return kernel.reshape(originals.WIDTH, -1).T.reshape(kernel.shape)


def flatten_channels_first(kernel):
    return kernel.reshape(4, 6, 5).swapaxes(0, 1).reshape(kernel.shape)


@pytest.mark.parametrize(
    ("pair", "path", "mistake", "place", "cause"),
    [
        ("gated", "Dense_3", np.transpose, "mix", "transposed weight: the port holds mix.weight"),
        ("gated", "Dense_2", lambda w: w.T.reshape(w.shape), "w2", "w2.weight was reshaped"),
        ("gated", "Dense_2", lambda w: 1.5 * w, "w2", "do not hold the values of w2.weight"),
        ("conv", "Conv_1", lambda w: w.swapaxes(0, 1), "down", "height and width"),
        ("conv", "Dense_0", flatten_channels_first, "head", "in another order along axis 1"),
        (
            "encoder",
            "blocks_0/MultiHeadDotProductAttention_0/key",
            swap_heads,
            "stack.layers.0.self_attn",
            "Its input has a match in the port",
        ),
    ],
)
def test_a_weight_copied_wrongly_by_hand_is_found(pair, path, mistake, place, cause):
    variables = jax.tree.map(np.array, transferred(pair)[2])
    layer = variables["params"]
    for name in path.split("/"):
        layer = layer[name]
    layer["kernel"] = mistake(layer["kernel"])
    report = compared(pair, variables=variables)
    assert report.first_difference.name == place, report
    assert cause in report.summary()


def test_a_head_that_lost_its_tie_is_filled_and_then_found_by_its_gradient():
    params = transferred("separate", "untied")[2]["params"]
    np.testing.assert_array_equal(params["Dense_4"]["kernel"], params["Embed_0"]["embedding"].T)
    report = compared("separate", "untied")
    assert report.first_difference.name == "tokens"
    assert "untied" in report.first_difference.cause, report

"""Rotary positions and grouped heads, written otherwise than in transformers on both sides."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from flax_transformer.parity import compare_modules, transfer_weights

WIDTH, HEADS, GROUPS, FEATURES = 24, 4, 2, 16
X = np.random.default_rng(0).standard_normal((2, 7, WIDTH), np.float32)


class Original(torch.nn.Module):
    """Turns neighbours as complex numbers, and leaves the rest to the fused function."""

    def __init__(self):
        super().__init__()
        sizes = [HEADS * FEATURES, GROUPS * FEATURES, GROUPS * FEATURES]
        self.inward = torch.nn.ModuleList(torch.nn.Linear(WIDTH, size) for size in sizes)
        self.outward = torch.nn.Linear(sizes[0], WIDTH)

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, FEATURES)).transpose(1, 2) for layer in self.inward)
        angles = torch.arange(x.shape[1])[:, None] * 1e4 ** -torch.arange(0, 1, 2 / FEATURES)
        turns = torch.polar(torch.ones_like(angles), angles)
        q, k = (torch.view_as_complex(y.unflatten(-1, (-1, 2))) * turns for y in (q, k))
        q, k = (torch.view_as_real(y).flatten(3) for y in (q, k))
        heads = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=True
        )
        return self.outward(heads.transpose(1, 2).flatten(2))


class Port(nn.Module):
    fault: str = ""

    @nn.compact
    def __call__(self, x):
        q, k, v = (nn.DenseGeneral((n, FEATURES))(x) for n in (HEADS, GROUPS, GROUPS))
        q, k = self.turn(q), self.turn(k)
        if self.fault == "groups":
            k, v = (jnp.tile(y, (HEADS // GROUPS, 1)) for y in (k, v))
        window = (2, 0) if self.fault == "window" else None
        heads = jax.nn.dot_product_attention(
            q, k, v, is_causal=self.fault != "causal", local_window_size=window
        )
        return nn.DenseGeneral(WIDTH, (-2, -1))(heads)

    def turn(self, x):
        base = 1e6 if self.fault == "base" else 1e4
        angles = np.arange(x.shape[1])[:, None, None] * base ** -np.arange(0, 1, 2 / FEATURES)
        halves = self.fault == "layout"
        a, b = jnp.split(x, 2, -1) if halves else (x[..., ::2], x[..., 1::2])
        pair = [a * np.cos(angles) - b * np.sin(angles), b * np.cos(angles) + a * np.sin(angles)]
        return jnp.stack(pair, -2 if halves else -1).reshape(x.shape)


@pytest.mark.filterwarnings("ignore:no pairing of these")
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("", None),
        ("base", "rotary base"),
        ("layout", "rotary layout"),
        ("groups", "order of grouped heads"),
        ("causal", "which a causal mask hides"),
        ("window", "outside a sliding window of 3"),
    ],
)
def test_a_fault_inside_two_fused_functions_is_named(fault, cause):
    torch.manual_seed(0)
    original, port = Original(), Port(fault)
    report = compare_modules(original, port, transfer_weights(original, port, X), X)
    first = report.first_difference
    assert first.name == "outward" and cause in (first.cause or "") if cause else report.ok, report

"""transformers' GPT-2, tiny and real, against a short Flax port."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from flax_transformer.parity import compare_modules, transfer_weights


class Block(nn.Module):
    heads: int
    fault: str

    @nn.compact
    def __call__(self, x):
        width = x.shape[-1]
        h = nn.LayerNorm(1e-6 if self.fault == "epsilon" else 1e-5)(x)
        q, k, v = (nn.DenseGeneral((self.heads, width // self.heads))(h) for _ in range(3))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
        scores = scores if self.fault == "scale" else scores / jnp.sqrt(q.shape[-1])
        past = jnp.tri(x.shape[1], dtype=bool)
        weights = nn.softmax(jnp.where(~past if self.fault == "mask" else past, scores, -1e30))
        x += nn.Dense(width)(jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape))
        h = nn.Dense(4 * width)(nn.LayerNorm(1e-5)(x))
        return x + nn.Dense(width)(nn.gelu(h, approximate=self.fault != "gelu"))


class GPT(nn.Module):
    sizes: tuple
    fault: str = ""
    faulty_layer: int = 1

    @nn.compact
    def __call__(self, ids):
        vocab, positions, width, layers, heads = self.sizes
        words = nn.Embed(vocab, width)
        x = words(ids) + nn.Embed(positions, width)(jnp.arange(ids.shape[1]))
        for layer in range(layers):
            x = Block(heads, self.fault if layer == self.faulty_layer else "")(x)
        return words.attend(nn.LayerNorm(1e-5)(x))


@pytest.fixture(scope="module", params=["tiny", pytest.param("real", marks=pytest.mark.slow)])
def gpt2(request):
    if request.param == "real":
        original = GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
        tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
        ids = np.array(
            [tokenizer.encode("A port is right when every layer gives the same numbers.")]
        )
    else:
        torch.manual_seed(0)
        sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 12, "n_layer": 2, "n_head": 2}
        original = GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=0.2)).eval()
        ids = np.random.default_rng(0).integers(11, size=(3, 5))
    config = original.config
    sizes = (config.vocab_size, config.n_positions, config.n_embd, config.n_layer, config.n_head)
    return original, sizes, transfer_weights(original, GPT(sizes), ids), ids


def test_the_right_port_passes(gpt2):
    original, sizes, variables, ids = gpt2
    report = compare_modules(original, GPT(sizes), variables, ids)
    report.assert_ok()
    gradients = [check for check in report.checks if check.what.startswith("gradient")]
    assert len(gradients) == len(list(original.parameters()))


@pytest.mark.slow  # test_ports.py plants the same faults in smaller models
@pytest.mark.parametrize(
    ("fault", "place", "cause"),
    [
        ("epsilon", "transformer.h.1.ln_1", "epsilon"),
        ("gelu", "transformer.h.1.mlp.act", "GELU's form"),
        ("scale", "transformer.h.1.attn.c_proj", "attention's scale"),
        ("mask", "transformer.h.1.attn.c_proj", "polarity"),
        ("transposed", "transformer.h.1.attn.c_proj", "transposed weight"),
    ],
)
def test_each_planted_fault_is_named(gpt2, fault, place, cause):
    original, sizes, variables, ids = gpt2
    if fault == "transposed":
        variables = jax.tree.map(lambda leaf: leaf, variables)
        layer = variables["params"]["Block_1"]["Dense_0"]
        layer["kernel"] = layer["kernel"].T
    report = compare_modules(original, GPT(sizes, fault), variables, ids)
    assert report.first_difference.name == place, report.summary()
    assert cause in (report.first_difference.cause or ""), report.summary()

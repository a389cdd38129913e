"""Today's parts against Qwen3's in transformers, which would show a mistake in both our models.

T5's relative positions are held to transformers' T5 in tests/interop.
"""

import numpy as np
import pytest
import torch
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RotaryEmbedding

from flax_transformer.parity.difference import relative_error
from flax_transformer.parity.twin import values
from parity_tests.settings import subject_for

NAMES = {
    "self_residual.norm": "input_layernorm",
    "self_attention.query": "self_attn.q_proj",
    "self_attention.key": "self_attn.k_proj",
    "self_attention.value": "self_attn.v_proj",
    "self_attention.output": "self_attn.o_proj",
    "self_attention.query_norm": "self_attn.q_norm",
    "self_attention.key_norm": "self_attn.k_norm",
    "feed_residual.norm": "post_attention_layernorm",
    "feed_forward.gate": "mlp.gate_proj",
    "feed_forward.expand": "mlp.up_proj",
    "feed_forward.contract": "mlp.down_proj",
}


@pytest.fixture(scope="module")
def subject():
    return subject_for("rotary", norm="rms", activation="silu")


@pytest.fixture(scope="module")
def in_flax(subject):
    return values.flax_values(subject, "float32")


@pytest.mark.parametrize(("base", "agrees"), [(10_000.0, True), (5000.0, False)])
def test_an_encoder_layer_is_qwen3s_without_its_causal_mask(subject, in_flax, base, agrees):
    ours = subject.config
    config = Qwen3Config(
        hidden_size=ours.embed_dim,
        intermediate_size=ours.hidden_dim,
        num_attention_heads=ours.num_heads,
        num_key_value_heads=ours.num_heads,
        head_dim=ours.head_width,
        rms_norm_eps=ours.norm_eps,
        rope_parameters={"rope_type": "default", "rope_theta": base},
        attn_implementation="eager",
    )
    layer, weights = Qwen3DecoderLayer(config, 0), subject.twin("float32").encoder.layers[0]
    layer.load_state_dict(
        {
            f"{NAMES[name.removesuffix('.weight')]}.weight": it
            for name, it in weights.state_dict().items()
        }
    )
    x = torch.tensor(in_flax["encoder.positions"][:1])  # the first pair has no padding
    turns = Qwen3RotaryEmbedding(config)(x, torch.arange(x.shape[1])[None])
    with torch.no_grad():
        theirs = layer(x, attention_mask=None, position_embeddings=turns)
    error = relative_error(np.asarray(in_flax["encoder.layers.0"][:1]), theirs)
    assert (error < 1e-5) == agrees

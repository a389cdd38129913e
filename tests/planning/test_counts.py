import jax
import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import flax_transformer as ft
import torch_reference
from flax_transformer.model.counts import count_parameters, training_flops

SMALL = {"src_vocab_size": 53, "tgt_vocab_size": 53, "embed_dim": 12, "num_heads": 3}
VARIANTS = [
    {"num_layers": 2},
    {"num_layers": 14, "num_decoder_layers": 1},
    {"num_layers": 1, "num_decoder_layers": 3, "ff_dim": 20, "pre_norm": False},
    {"num_layers": 1, "src_vocab_size": 31, "positions": "learned", "max_length": 70},
    {"num_layers": 1, "tie_embeddings": False, "output_bias": True, "embed_norm": True},
    {"num_layers": 1, "src_vocab_size": 31, "tie_embeddings": False, "final_norm": False},
    {"num_layers": 1, "positions": "relative", "norm": "rms", "bias": False, "head_size": 5},
    {"num_layers": 1, "positions": "rotary", "qk_norm": True, "gated": True},
]


@pytest.mark.parametrize("variant", VARIANTS)
def test_parameters_equal_both_models(variant):
    model, twin = (each.create_model(**SMALL | variant) for each in (ft, torch_reference))
    ids = np.zeros((1, 2), np.int32)
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), ids, ids))["params"]
    assert count_parameters(model.config) == sum(leaf.size for leaf in jax.tree.leaves(shapes))
    assert count_parameters(model.config) == sum(weight.numel() for weight in twin.parameters())


@pytest.mark.parametrize("variant", VARIANTS)
def test_flops_equal_pytorchs_counter_on_the_twin(variant):
    lengths = np.array([[3, 17], [64, 5], [1, 1], [40, 41]], np.uint8)  # squares overflow uint8
    twin = torch_reference.create_model(**SMALL | variant)
    with FlopCounterMode(display=False) as counter:
        for pair in lengths.tolist():
            twin(*(torch.full((1, length), 5) for length in pair)).sum().backward()
    ours = training_flops(ft.create_model(**SMALL | variant).config, lengths)
    assert ours == pytest.approx(counter.get_total_flops(), rel=1e-3)

"""A model's parameters and FLOPs. They are read off its own tensors, so they follow any change."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
from jaxtyping import Int

from flax_transformer.config import ModelConfig
from flax_transformer.model.weights import parameter_shapes

SOURCE_PROJECTIONS = ("cross_attention.key.kernel", "cross_attention.value.kernel")
MOST_TRACED = 12  # layers in a stack; any more are taken to be like the last of these


def count_parameters(config: ModelConfig) -> int:
    """Every trained number; a tied table counts once."""
    return _tensor_sizes(config).total()


def training_flops(config: ModelConfig, lengths: Int[np.ndarray, "pairs 2"]) -> float:
    """FLOPs of the matrix products, forward and backward, for one pass over pairs of these lengths.

    A multiply-add is two FLOPs, and each product needs two more of its size for the gradients.
    Padding is left out. Causal attention counts in full, since that is how it is computed.
    """
    lengths = np.asarray(lengths).reshape(-1, 2)
    # Sums of s, t, s², s·t and t², without a float copy of a corpus's lengths.
    source, target = lengths.sum(axis=0, dtype=np.float64)
    products = np.einsum("pi,pj->ij", lengths, lengths, dtype=np.float64)

    multiply_adds = target * config.embed_dim * config.num_outputs  # the logits
    for name, size in _tensor_sizes(config).items():
        if name.endswith(".kernel"):
            on_source = name.startswith("encoder") or name.endswith(SOURCE_PROJECTIONS)
            multiply_adds += size * (source if on_source else target)
    # Q·Kᵀ and weights·V each cost the heads' width for every pair of a query and a key.
    encoder, decoder = products[0, 0], products[1, 1] + products[0, 1]
    attended = config.num_layers * encoder + config.decoder_layers * decoder
    return float(6 * (multiply_adds + 2 * config.num_heads * config.head_width * attended))


def _tensor_sizes(config: ModelConfig) -> Counter[str]:
    depths = {"encoder": config.num_layers, "decoder": config.decoder_layers}
    encoder, decoder = (min(depth, MOST_TRACED) for depth in depths.values())
    if max(depths.values()) > MOST_TRACED:
        config = replace(config, num_layers=encoder, num_decoder_layers=decoder)
    sizes: Counter[str] = Counter()
    for name, shape in parameter_shapes(config).items():
        stack, is_last, _ = name.partition(f".layers_{MOST_TRACED - 1}.")
        sizes[name] = math.prod(shape) * (depths[stack] - MOST_TRACED + 1 if is_last else 1)
    return sizes

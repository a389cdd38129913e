"""A trained model, grown to a larger size that computes the same function.

How long decoding takes depends on the sizes and on the lengths of the outputs. Two cores cannot
train the tutorial's size until it writes sentences, so a small model is trained and then grown.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from flax_transformer.config import ModelConfig
from flax_transformer.model.embeddings import sinusoids

Params = dict[str, Any]


def grown(
    config: ModelConfig, params: Params, width: int, depth: int
) -> tuple[ModelConfig, Params]:
    """Every vector and head is repeated to fill `width`, and the added layers add nothing."""
    copies, small = width // config.embed_dim, flatten_dict(params)
    large = {}
    for path, value in small.items():
        if path[-1] == "kernel":
            large[path] = np.tile(value, (copies, copies)) / copies
        else:
            large[path] = np.tile(value, copies)
    # The table is scaled by √width on the way in, and summed over the copies on the way out.
    for path in (
        ("tgt_embedding", "embedding"),
        *(("decoder", "norm", x) for x in ("scale", "bias")),
    ):
        large[path] /= math.sqrt(copies)
    positions = np.tile(sinusoids(config.max_length, config.embed_dim), copies).astype(np.float32)
    for stack in ("encoder", "decoder"):
        large[stack, "positions", "table", "embedding"] = positions
        for path in [path for path in small if path[:2] == (stack, "layers_0")]:
            silent = path[-2] in ("output", "contract")
            for layer in range(config.num_layers, depth):
                large[stack, f"layers_{layer}", *path[2:]] = large[path] * (not silent)
    sizes = {"num_heads": config.num_heads * copies, "ff_dim": config.hidden_dim * copies}
    config = replace(config, embed_dim=width, num_layers=depth, positions="learned", **sizes)  # type: ignore[arg-type]
    return config, unflatten_dict(large)

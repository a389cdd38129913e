"""Steps sized to a pretrained model, whose weights may have any scale.

Adam moves each number by about the learning rate, however large that number is. T5's weights are
ten times NLLB's, so one rate for new tokens and LoRA's matrices could not suit both models.
"""

import math

import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float

from flax_transformer.config import TrainConfig
from flax_transformer.model.weights import Params
from flax_transformer.training.lora import BY_TOKEN, UP

NEW_TOKEN_RATE = 0.02  # at its peak, as a share of the table's typical value
SAMPLED_ROWS = 128


def scale_to_weights(steps: Params, weights: Params, config: TrainConfig) -> Params:
    """The optimizer's `steps`, with those of LoRA and of new tokens scaled to suit `weights`."""
    flat, whole, new = flatten_dict(steps), flatten_dict(weights), config.new_tokens
    for path, step in flat.items():
        if path[-2:] == UP:
            kernel = whole[(*path[:-2], "kernel")]
            flat[path] = step * _typical(kernel) * math.sqrt(len(kernel))  # 1 in a new model
        elif path[0] in BY_TOKEN and new:
            size = _typical(whole[path]) if step.ndim > 1 else 1  # a bias counts in logits
            is_new = jnp.indices(step.shape)[0] >= len(step) - new
            flat[path] = jnp.where(is_new, step * (NEW_TOKEN_RATE * size / config.lr), step)
    return unflatten_dict(flat)


def _typical(matrix: Float[Array, "rows columns"]) -> Float[Array, ""]:
    """The root of the mean square, over a sample of the rows."""
    return jnp.sqrt(jnp.square(matrix[:: len(matrix) // SAMPLED_ROWS + 1]).mean())

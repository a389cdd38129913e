"""LoRA (Hu et al. 2021): the weights stay frozen, and small updates to them are trained.

A kernel's update is down·up, two thin matrices. A token table's update is the rows of the new
tokens. Each is added to its module's output, so no array of a frozen weight's size gets a gradient.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Float

from flax_transformer.config import ModelConfig, TrainConfig
from flax_transformer.errors import InputError
from flax_transformer.model.weights import Params
from flax_transformer.runs.files import STATE, read_tensors, write_tensors

DOWN, UP = ("down", "kernel"), ("up", "kernel")
BY_TOKEN = ("src_embedding", "tgt_embedding", "output_embedding", "output_bias")
FROZEN = f"{STATE}/frozen.safetensors"
NEW_TOKEN_RATE = 0.02  # at its peak, as a share of the table's typical value
SAMPLED_ROWS = 128


def create_updates(frozen: Params, config: TrainConfig) -> Params:
    """Updates that change nothing yet. Only the shapes of `frozen` are read."""
    rng, updates = np.random.default_rng(config.seed), {}
    for path, weight in sorted(flatten_dict(frozen).items()):
        if path[-1] == "kernel":
            inputs, outputs = weight.shape
            rank = min(config.lora or 0, inputs, outputs)
            down = rng.normal(0, inputs**-0.5, (inputs, rank))
            updates[path[:-1] + DOWN] = down.astype(weight.dtype)
            updates[path[:-1] + UP] = np.zeros((rank, outputs), weight.dtype)
        elif path[0] in BY_TOKEN and config.new_tokens:
            updates[path] = np.zeros((config.new_tokens, *weight.shape[1:]), weight.dtype)
    return unflatten_dict(updates)


def applying(updates: Params) -> AbstractContextManager:
    """Within this, each linear layer and each token table adds its update to what it returns."""
    flat = flatten_dict(updates)

    def updated(method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
        y, module = method(*args, **kwargs), context.module
        if context.method_name != "__call__":
            return y
        if (down := flat.get(module.path + DOWN)) is not None:
            up = flat[module.path + UP]
            return y + args[0] @ down.astype(y.dtype) @ up.astype(y.dtype)
        if (rows := flat.get((*module.path, "embedding"))) is not None:
            first_new = module.num_embeddings - len(rows)
            return y + jax.nn.one_hot(args[0] - first_new, len(rows)) @ rows
        return y

    return nn.intercept_methods(updated)


def output_updates(updates: Params, config: ModelConfig) -> tuple[Array, Array | None] | None:
    """Like `Transformer.output_weights`, for the last of its tokens. None if none is trained."""
    table = updates.get("tgt_embedding" if config.tie_embeddings else "output_embedding")
    never_written = config.tgt_vocab_size - config.num_outputs
    if not table or (rows := len(table["embedding"]) - never_written) <= 0:
        return None
    bias = updates["output_bias"][:rows] if config.output_bias else None
    return table["embedding"][:rows].T, bias


def merged(frozen: Params, updates: Params) -> Params:
    """The weights of an ordinary model that computes the same."""
    weights, flat = flatten_dict(frozen), flatten_dict(updates)
    for path, update in flat.items():
        if path[-2:] == UP:
            kernel = (*path[:-2], "kernel")
            weights[kernel] = _plus_product(weights[kernel], flat[path[:-2] + DOWN], update)
        elif path[0] in BY_TOKEN:
            weights[path] = _plus_last_rows(weights[path], update)
    return unflatten_dict(weights)


@jax.jit
def _plus_product(
    kernel: Float[Array, "inputs outputs"],
    down: Float[Array, "inputs rank"],
    up: Float[Array, "rank outputs"],
) -> Float[Array, "inputs outputs"]:
    return kernel + jnp.matmul(down, up, precision="highest")


@jax.jit
def _plus_last_rows(table: Float[Array, "vocab ..."], rows: Float[Array, "new ..."]) -> Array:
    return table.at[-len(rows) :].add(rows)


def scale_to_weights(weights: Params, config: TrainConfig, steps: Params) -> Params:
    """The optimizer's `steps`, with those of what a fine-tuning adds scaled to suit `weights`.

    Adam moves each number by about the learning rate, however large that number is. T5's weights
    are ten times NLLB's, so one rate for new tokens and for updates could not suit both models.
    """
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


def freeze(run: Path, base_weights: Callable[[], Params]) -> Params:
    """Checkpoints hold only the updates, so the run saves the weights once, at its start."""
    if (run / FROZEN).is_file():
        return read_frozen(run)
    (run / STATE).mkdir(exist_ok=True)
    write_tensors(run / FROZEN, weights := base_weights(), {})
    return weights


def read_frozen(run: Path) -> Params:
    try:
        return unflatten_dict(read_tensors(run / FROZEN)[0], sep=".")
    except (OSError, ValueError) as error:
        raise InputError(
            f"{run / FROZEN} is missing or damaged, and a LoRA run cannot go on without it; "
            f"restore it from a copy, or start a new run with --init-from {run}"
        ) from error

"""A model's weights: making them, and finding their shapes without making them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Array

from flax_transformer.config import ModelConfig
from flax_transformer.errors import InputError
from flax_transformer.model.transformer import Transformer

Params = dict[str, Any]

_ONE_TOKEN = jax.ShapeDtypeStruct((1, 1), jnp.int32)


def init_params(model: Transformer, seed: int = 0, branch_init: float = 1.0) -> Params:
    """With a small `branch_init` each layer starts near the identity, and learns sooner."""

    def scaled(path: tuple[Any, ...], weight: Array) -> Array:
        ends_a_branch = jax.tree_util.keystr(path[-2:-1], simple=True) in ("output", "contract")
        return weight * branch_init if ends_a_branch else weight

    plain = Transformer(model.config, model.dtype)
    variables = plain.lazy_init(jax.random.key(seed), _ONE_TOKEN, _ONE_TOKEN)
    return jax.tree.map_with_path(scaled, variables["params"])


@lru_cache
def parameter_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Each tensor's shape, under its name in `model.safetensors`."""
    if config.positions != "learned":  # even a trace would compute the whole table
        config = replace(config, max_length=2)
    model = Transformer(config)
    traced = jax.eval_shape(lambda ids: model.init(jax.random.key(0), ids, ids), _ONE_TOKEN)
    return {name: leaf.shape for name, leaf in flatten_dict(traced["params"], sep=".").items()}


class TensorMismatch(InputError):
    """A tensor is missing, extra or misshapen. `name` is the first such."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


def check_shapes(tensors: Params, shapes: Mapping[str, tuple[int, ...]], what: str) -> None:
    """`tensors` may be nested, or named by dotted paths as `shapes` are."""
    found = {name: tuple(np.shape(each)) for name, each in flatten_dict(tensors, sep=".").items()}
    problems = {name: "is missing" for name in shapes if name not in found}
    for name, shape in found.items():
        if name not in shapes:
            problems[name] = "is extra"
        elif shape != shapes[name]:
            problems[name] = f"has shape {shape}, not {shapes[name]}"
    if problems:
        listed = "; ".join(f"{name} {problem}" for name, problem in list(problems.items())[:8])
        more = f"; and {len(problems) - 8} more" if len(problems) > 8 else ""
        message = f"{what} do not fit the model's settings: {listed}{more}"
        raise TensorMismatch(next(iter(problems)), message)

"""Clipping, AdamW and Muon, with PyTorch's conventions."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from flax_transformer.config import TrainConfig
from flax_transformer.errors import InputError
from flax_transformer.model.weights import Params
from flax_transformer.training.muon import Orthogonalize, orthogonalize, scale_by_muon
from flax_transformer.training.schedule import learning_rate

OPTIMIZER_SETTINGS = (
    *("optimizer", "lr", "warmup", "num_cycles"),
    *("beta1", "beta2", "adam_eps", "weight_decay", "clip_norm"),
)


def make_optimizer(
    rate: optax.ScalarOrSchedule, config: TrainConfig, orthogonalize: Orthogonalize = orthogonalize
) -> optax.GradientTransformation:
    """AdamW or Muon. Their state is Adam's moments, so each step can make one with its own rate."""
    muon = partial(scale_by_muon, orthogonalize=orthogonalize)
    direction = optax.scale_by_adam if config.optimizer == "adamw" else muon
    return optax.chain(
        direction(config.beta1, config.beta2, config.adam_eps),
        optax.add_decayed_weights(config.weight_decay),
        optax.scale_by_learning_rate(rate),
    )


def clip_gradients(gradients: Params, limit: float) -> tuple[Params, Float[Array, ""]]:
    """Scale by limit / max(norm, limit); a limit of 0 means none. Also returns the norm before."""
    norm = optax.tree.norm(gradients)
    if limit:
        gradients = jax.tree.map(lambda g: g * (limit / jnp.maximum(norm, limit)), gradients)
    return gradients, norm


def create_optimizer(steps: int, **settings: Any) -> optax.GradientTransformation:
    """`train`'s clipping, optimizer and schedule, for a loop of one's own that takes `steps`.

    `settings` are those of `train`, such as `lr=3e-3` or `optimizer="muon"`.
    """
    if unused := sorted(settings.keys() - OPTIMIZER_SETTINGS):
        raise InputError(f"an optimizer takes {', '.join(OPTIMIZER_SETTINGS)}, not {unused[0]}")
    config = TrainConfig(steps=steps, **settings)
    return optax.chain(
        optax.stateless(lambda gradients, _: clip_gradients(gradients, config.clip_norm)[0]),
        make_optimizer(lambda step: learning_rate(step / steps, config), config),
    )

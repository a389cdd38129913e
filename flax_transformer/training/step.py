"""One optimizer step, as a pure function.

`train` runs fast/training/step.py, which finds the same gradients in less time and memory, and
then calls `apply_gradients` too.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from flax_transformer.config import TrainConfig
from flax_transformer.data.batches import Batch
from flax_transformer.model import Transformer
from flax_transformer.model.weights import Params
from flax_transformer.training.loss import mean_loss
from flax_transformer.training.muon import Orthogonalize, orthogonalize
from flax_transformer.training.optimizer import clip_gradients, make_optimizer
from flax_transformer.training.schedule import learning_rate
from flax_transformer.training.state import TrainState


class StepMetrics(NamedTuple):
    loss: Float[Array, ""]
    lr: Float[Array, ""]
    grad_norm: Float[Array, ""]


@partial(jax.jit, static_argnames=("model", "config"))
def train_step(
    model: Transformer,
    config: TrainConfig,
    state: TrainState,
    batch: Batch,
    progress: Float[ArrayLike, ""],
) -> tuple[TrainState, StepMetrics]:
    """`progress` runs from 0 to 1. It is an argument, so steps, epochs or a clock can set it."""

    def loss_of(params: Params) -> Float[Array, ""]:
        return mean_loss(model, params, batch, config.label_smoothing, step_key(state))

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return apply_gradients(config, state, loss, gradients, progress)


def step_key(state: TrainState) -> PRNGKeyArray:
    """The dropout key follows from the step's number, so a resumed run draws the same masks."""
    key = jax.random.wrap_key_data(jnp.asarray(state.dropout_key), impl="threefry2x32")
    return jax.random.fold_in(key, state.step)


def apply_gradients(
    config: TrainConfig,
    state: TrainState,
    loss: Float[Array, ""],
    gradients: Params,
    progress: Float[ArrayLike, ""],
    rescale: Callable[[Params], Params] = lambda updates: updates,
    orthogonalize: Orthogonalize = orthogonalize,
) -> tuple[TrainState, StepMetrics]:
    """Clip the gradients and step the optimizer. A fine-tuning may `rescale` the updates."""
    gradients, norm = clip_gradients(gradients, config.clip_norm)
    rate = learning_rate(progress, config).astype(loss.dtype)
    optimizer = make_optimizer(rate, config, orthogonalize)
    updates, opt_state = optimizer.update(gradients, state.opt_state, state.params)
    params = optax.apply_updates(state.params, rescale(updates))
    state = state._replace(params=params, opt_state=opt_state, step=state.step + 1)
    return state, StepMetrics(loss, rate, norm)

"""One optimizer step, as a pure function that compiles to a single program."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, UInt32

from flax_transformer.config import TrainConfig
from flax_transformer.data.batches import Batch
from flax_transformer.devices.mesh import Placement
from flax_transformer.model import Transformer
from flax_transformer.model.weights import Params, init_params
from flax_transformer.training.lora import create_updates
from flax_transformer.training.loss import batch_loss, count_targets
from flax_transformer.training.optimizer import clip_gradients, make_optimizer
from flax_transformer.training.pace import paced
from flax_transformer.training.schedule import learning_rate


class TrainState(NamedTuple):
    params: Params  # what is trained: the weights, or LoRA's updates to them
    opt_state: optax.OptState
    step: Int[Array | np.ndarray, ""]
    dropout_key: UInt32[Array | np.ndarray, "2"]  # folded with the step, so a resume draws alike


class StepMetrics(NamedTuple):
    loss: Float[Array, ""]
    lr: Float[Array, ""]
    grad_norm: Float[Array, ""]


def init_state(params: Params, config: TrainConfig) -> TrainState:
    """On the host, since it may fit the devices only in parts. Adam's moments start at 0."""
    key = np.random.SeedSequence(config.seed).generate_state(2)
    params = create_updates(params, config) if config.lora else jax.tree.map(np.array, params)
    opt_state = _zeros(jax.eval_shape(make_optimizer(0.0, config).init, params))
    return TrainState(params, opt_state, np.zeros((), np.int32), key)


def blank_state(model: Transformer, config: TrainConfig) -> TrainState:
    """The right shapes, for a checkpoint or another process to fill."""
    return init_state(blank_weights(model), config)


def blank_weights(model: Transformer) -> Params:
    return _zeros(jax.eval_shape(lambda: init_params(model, 0)))


def _zeros(shapes: Any) -> Any:
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def step_key(state: TrainState) -> PRNGKeyArray:
    """The dropout key of the next step."""
    key = jax.random.wrap_key_data(jnp.asarray(state.dropout_key), impl="threefry2x32")
    return jax.random.fold_in(key, state.step)


def loss_and_gradients(
    model: Transformer,
    config: TrainConfig,
    params: Params,
    batch: Batch,
    key: PRNGKeyArray,
    placement: Placement | None = None,
    frozen: Params | None = None,
) -> tuple[Float[Array, ""], Params]:
    """The mean over tokens. Parts are summed first, so how the batch is cut changes nothing."""
    tokens = count_targets(batch)

    @jax.value_and_grad
    def share(params: Params, part: Batch, key: PRNGKeyArray) -> Array:
        weights, updates = (frozen, params) if frozen else (params, None)
        smoothing = config.label_smoothing
        return batch_loss(model, weights, part, smoothing, key, placement, updates) / tokens

    if config.accumulate == 1:
        return share(params, batch, key)

    def add_part(totals: tuple, part: tuple[Batch, PRNGKeyArray]) -> tuple[tuple, None]:
        return jax.tree.map(jnp.add, totals, share(params, *part)), None

    def cut(rows: Array) -> Array:
        rows = jnp.pad(rows, [(0, -len(rows) % config.accumulate), (0, 0)])
        return rows.reshape(-1, config.accumulate, rows.shape[1]).swapaxes(0, 1)

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(share, params, batch, key))
    parts = jax.tree.map(cut, batch), jax.random.split(key, config.accumulate)
    return jax.lax.scan(add_part, zeros, parts)[0]


@partial(jax.jit, static_argnames=("model", "config", "placement"), donate_argnames="state")
def train_step(
    model: Transformer,
    config: TrainConfig,
    state: TrainState,
    batch: Batch,
    progress: Float[ArrayLike, ""],
    placement: Placement | None = None,
    frozen: Params | None = None,
) -> tuple[TrainState, StepMetrics]:
    """`progress`, from 0 to 1, is an argument so that steps, epochs or a clock can drive it.

    With LoRA, `frozen` holds the model's weights.
    """
    params, key = state.params, step_key(state)
    if placement:
        params, frozen = placement.whole((params, frozen))
    loss, gradients = loss_and_gradients(model, config, params, batch, key, placement, frozen)
    gradients = placement.like_weights(gradients) if placement else gradients
    gradients, norm = clip_gradients(gradients, config.clip_norm)
    rate = learning_rate(progress, config).astype(loss.dtype)
    optimizer = make_optimizer(rate, config, model.fast.bf16_products)
    updates, opt_state = optimizer.update(gradients, state.opt_state, state.params)
    params = optax.apply_updates(state.params, paced(updates, frozen or state.params, config))
    state = state._replace(params=params, opt_state=opt_state, step=state.step + 1)
    result = state, StepMetrics(loss, rate, norm)
    return placement.like_weights(result) if placement else result

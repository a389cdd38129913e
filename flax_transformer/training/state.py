"""What a training step changes, which is also what a checkpoint holds."""

from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array, Int, UInt32

from flax_transformer.config import ModelConfig, TrainConfig
from flax_transformer.model import Transformer
from flax_transformer.model.weights import Params, init_params
from flax_transformer.training import lora
from flax_transformer.training.optimizer import make_optimizer


class TrainState(NamedTuple):
    params: Params  # what is trained: the weights, or LoRA's updates to them
    opt_state: optax.OptState
    step: Int[Array | np.ndarray, ""]
    dropout_key: UInt32[Array | np.ndarray, "2"]


def init_state(params: Params, config: TrainConfig) -> TrainState:
    """The state at step 0. It is made in NumPy, since it may fit the devices only in parts."""
    return _start(params if config.lora else jax.tree.map(np.array, params), config)


def weights_of(state: TrainState, frozen: Params | None) -> Params:
    """The weights of an ordinary model. Under LoRA, `frozen` holds those that it began with."""
    return lora.merged(frozen, state.params) if frozen else state.params


def blank_state(model: ModelConfig, config: TrainConfig) -> TrainState:
    """Arrays of the right shapes, for a checkpoint or another process to fill."""
    return _start(blank_weights(model), config)


def blank_weights(model: ModelConfig) -> Params:
    return _zeros(jax.eval_shape(lambda: init_params(Transformer(model))))


def _start(params: Params, config: TrainConfig) -> TrainState:
    trained = lora.create_updates(params, config) if config.lora else params
    opt_state = _zeros(jax.eval_shape(make_optimizer(0.0, config).init, trained))
    key = np.random.SeedSequence(config.seed).generate_state(2)
    return TrainState(trained, opt_state, np.zeros((), np.int32), key)


def _zeros(shapes: Any) -> Any:
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)

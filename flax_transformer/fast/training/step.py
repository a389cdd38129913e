"""The step of training/step.py, with its batch split over devices and into micro-batches.

Each device finds the gradients of its own rows. They are added up across the devices once, at the
end and in float32. The loss is a sum over tokens, so how the batch is cut changes nothing.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from flax_transformer.config import TrainConfig
from flax_transformer.data.batches import Batch
from flax_transformer.devices.mesh import AXIS, Placement, gather
from flax_transformer.fast import products
from flax_transformer.fast.model import FastTransformer
from flax_transformer.fast.training.loss import batch_loss
from flax_transformer.model.weights import Params
from flax_transformer.training import lora, muon
from flax_transformer.training.loss import count_targets
from flax_transformer.training.state import TrainState
from flax_transformer.training.step import StepMetrics, apply_gradients, step_key

Gradients = tuple[Float[Array, ""], Params]  # with their loss


@dataclass(frozen=True)
class StepPlan:
    """All that a compiled step depends on, apart from the shapes of its arrays."""

    model: FastTransformer
    config: TrainConfig
    placement: Placement | None = None  # None for one device
    pieces: int = 1  # each of `accumulate`'s parts is cut into this many, with the same dropout


@partial(jax.jit, static_argnames="plan", donate_argnames="state")
def train_step(
    plan: StepPlan,
    state: TrainState,
    batch: Batch,
    progress: Float[ArrayLike, ""],
    frozen: Params | None = None,
) -> tuple[TrainState, StepMetrics]:
    """With LoRA, `frozen` holds the model's weights."""
    arrays = state.params, frozen, batch, step_key(state), count_targets(batch)
    find = gradients_on_devices if plan.placement else summed_gradients
    loss, gradients = find(plan, *arrays)
    orthogonalize = partial(_orthogonalize, plan)
    rescale = partial(lora.scale_to_weights, frozen or state.params, plan.config)
    result = apply_gradients(plan.config, state, loss, gradients, progress, rescale, orthogonalize)
    return plan.placement.like_weights(result) if plan.placement else result


def summed_gradients(
    plan: StepPlan,
    params: Params,
    frozen: Params | None,
    batch: Batch,
    key: PRNGKeyArray,
    tokens: ArrayLike,
    device: ArrayLike = 0,
) -> Gradients:
    """The share of one device's rows in the mean over all `tokens`, and its gradients."""
    parts, pieces = plan.config.accumulate, plan.pieces
    part_rows = -(-len(batch.src) // parts)
    piece_rows = -(-part_rows // pieces)

    @jax.value_and_grad
    def share(params: Params, rows: Batch, key: PRNGKeyArray, first_row: ArrayLike) -> Array:
        weights, updates = (frozen, params) if frozen else (params, None)
        with _dropout_from(device * part_rows + first_row):
            loss = batch_loss(plan.model, weights, rows, plan.config.label_smoothing, key, updates)
        return loss / tokens

    if parts == pieces == 1:
        return share(params, batch, key, 0)

    def cut(rows: Array) -> Array:
        """The parts take the rows in turn, and a part's pieces take its rows in order."""
        rows = jnp.pad(rows, [(0, part_rows * parts - len(rows)), (0, 0)])
        rows = rows.reshape(part_rows, parts, -1).swapaxes(0, 1)
        rows = jnp.pad(rows, [(0, 0), (0, piece_rows * pieces - part_rows), (0, 0)])
        return rows.reshape(parts * pieces, piece_rows, -1)

    def add(totals: Gradients, micro_batch: tuple) -> tuple[Gradients, None]:
        return jax.tree.map(jnp.add, totals, share(params, *micro_batch)), None

    part, piece = jnp.divmod(jnp.arange(parts * pieces), pieces)
    keys = jax.random.split(key, parts) if parts > 1 else key[None]
    micro_batches = jax.tree.map(cut, batch), keys[part], piece * piece_rows
    zeros = jnp.zeros((), jax.tree.leaves(params)[0].dtype), jax.tree.map(jnp.zeros_like, params)
    return jax.lax.scan(add, zeros, micro_batches)[0]


def gradients_on_devices(
    plan: StepPlan, params: Params, frozen: Params | None, *rest: Any
) -> Gradients:
    """`summed_gradients` of all devices' rows, laid out as the weights are."""
    assert plan.placement
    specs, frozen_specs = plan.placement.specs((params, frozen))

    def usable(shards: Params, whole: Params, by_layer: bool) -> Params:
        """The model gathers its kernels as it needs them. All else is gathered here, once."""

        def each(path: tuple, shard: Array, whole: Array) -> Array:
            waits = by_layer and path[-1].key == "kernel"
            return shard if waits else gather(shard, whole.shape, shard.dtype)

        return jax.tree.map_with_path(each, shards, whole)

    def total(gradient: Array, spec: PartitionSpec) -> Array:
        """The gradient of `gather` has already added up those of the shards."""
        return gradient if AXIS in spec else jax.lax.psum(gradient, AXIS)

    def on_device(
        shards: Params, frozen_shards: Any, batch: Batch, key: Array, tokens: Array
    ) -> Gradients:
        trained, to_shards = jax.vjp(lambda shards: usable(shards, params, not frozen), shards)
        fixed = usable(frozen_shards, frozen, True) if frozen else None
        device = jax.lax.axis_index(AXIS)
        loss, gradients = summed_gradients(plan, trained, fixed, batch, key, tokens, device)
        return jax.lax.psum(loss, AXIS), jax.tree.map(total, *to_shards(gradients), specs)

    rows, everywhere = PartitionSpec(AXIS), PartitionSpec()
    return jax.shard_map(
        on_device,
        mesh=plan.placement.mesh,
        in_specs=(specs, frozen_specs, rows, everywhere, everywhere),
        out_specs=(everywhere, specs),
        check_vma=False,
    )(params, frozen, *rest)


def _dropout_from(first_row: ArrayLike) -> AbstractContextManager:
    """Within this, dropout draws the masks that these rows would get in the uncut batch."""

    def shifted(method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
        if context.method_name == "keep_mask":
            (index,) = args
            return method(index + jnp.uint32(first_row) * jnp.uint32(index[0].size))
        return method(*args, **kwargs)

    return nn.intercept_methods(shifted)


def _orthogonalize(plan: StepPlan, stack: muon.Matrices) -> muon.Matrices:
    """Muon's iteration, in the precision of the model's products and on each device's share."""
    matmul: Callable[..., Array] = muon.matmul
    dtype = stack.dtype
    if plan.model.fast.bf16_products:
        matmul = products.bf16_matmul
    elif plan.model.dtype == jnp.bfloat16:
        matmul, stack = products.tensor_core_matmul, stack.astype(jnp.bfloat16)

    def iterate(matrices: muon.Matrices) -> muon.Matrices:
        return muon.orthogonalize(matrices.astype(dtype), matmul).astype(matrices.dtype)

    found = plan.placement.map_matrices(iterate, stack) if plan.placement else iterate(stack)
    return found.astype(dtype)

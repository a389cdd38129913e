"""Where arrays lie: a batch's rows are split over all devices, and on request the weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array

from flax_transformer.data.batches import Batch

AXIS = "devices"


@dataclass(frozen=True)
class Placement:
    mesh: Mesh
    shard_weights: bool = False

    @classmethod
    def on(cls, devices: Sequence[Any], shard_weights: bool = False) -> Self:
        by_process = sorted(devices, key=lambda device: device.process_index)
        return cls(Mesh(np.array(by_process), (AXIS,)), shard_weights)

    @property
    def by_rows(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(AXIS))

    def of_weight(self, shape: tuple[int, ...]) -> NamedSharding:
        """A matrix is split along its longest side that the devices divide; the rest is copied."""
        even = [axis for axis, size in enumerate(shape) if size % self.mesh.size == 0]
        if not self.shard_weights or len(shape) < 2 or not even:
            return NamedSharding(self.mesh, PartitionSpec())
        axis = max(even, key=shape.__getitem__)
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, AXIS))

    def specs(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: self.of_weight(leaf.shape).spec, tree)

    def like_weights(self, tree: Any) -> Any:
        """Inside a compiled function: laid out as the weights are."""
        layouts = jax.tree.map(lambda leaf: self.of_weight(leaf.shape), tree)
        return jax.lax.with_sharding_constraint(tree, layouts)

    def map_matrices(self, function: Callable[[Array], Array], stack: Array) -> Array:
        """`function` of a stack of weights, where each device gets whole matrices of its own."""
        spec = self.of_weight(stack.shape[1:]).spec
        axis = 1 + spec.index(AXIS) if AXIS in spec else None

        def on_device(shards: Array) -> Array:
            if axis:
                own = jax.lax.all_to_all(shards, AXIS, 0, axis, tiled=True)
                return jax.lax.all_to_all(function(own), AXIS, axis, 0, tiled=True)
            own = shards.reshape(self.mesh.size, -1, *shards.shape[1:])[jax.lax.axis_index(AXIS)]
            return jax.lax.all_gather(function(own), AXIS, tiled=True)

        layout = PartitionSpec(None, *spec)
        mapped = jax.shard_map(
            on_device, mesh=self.mesh, in_specs=layout, out_specs=layout, check_vma=False
        )
        padded = jnp.pad(stack, [(0, -len(stack) % self.mesh.size), (0, 0), (0, 0)])
        return mapped(padded)[: len(stack)]

    def put_state(self, state: Any, donated: bool = True) -> Any:
        """Process 0's arrays, from its host to the devices of all."""

        def put(array: np.ndarray) -> jax.Array:
            if jax.process_count() > 1:
                array = multihost_utils.broadcast_one_to_all(array)
            # A CPU may share the array's memory, so what a step writes over is copied first.
            whole, own = np.asarray(array), np.array if donated else np.asarray
            layout = self.of_weight(whole.shape)
            return jax.make_array_from_callback(whole.shape, layout, lambda at: own(whole[at]))

        return jax.tree.map(put, state)

    def own_rows(self, rows: int) -> slice:
        """Those of a batch's rows that go to this process's devices."""
        devices, each = self.mesh.devices.tolist(), rows // self.mesh.size
        first = devices.index(self.mesh.local_devices[0])
        return slice(first * each, (first + len(self.mesh.local_devices)) * each)

    def put_batch(self, own: Batch, rows: int) -> Batch:
        """A batch of so many rows, of which this process gives its `own_rows`."""

        def put(array: np.ndarray) -> jax.Array:
            shape = rows, array.shape[1]
            return jax.make_array_from_process_local_data(self.by_rows, array, shape)

        return jax.tree.map(put, own)


def gather(shard: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Inside `jax.shard_map`: the whole array of this shape, from the devices' shards.

    It travels as `dtype`, but its gradient is summed over the devices in the shard's precision.
    """
    if shard.shape == shape:
        return shard
    (axis,) = np.flatnonzero(np.subtract(shape, shard.shape)).tolist()
    wide = shard.dtype

    def scatter(gradient: Array) -> Array:
        return jax.lax.psum_scatter(gradient.astype(wide), AXIS, scatter_dimension=axis, tiled=True)

    @jax.custom_gradient
    def whole(shard: Array) -> tuple[Array, Callable[[Array], Array]]:
        return jax.lax.all_gather(shard.astype(dtype), AXIS, axis=axis, tiled=True), scatter

    return whole(shard)


def to_host(tree: Any) -> Any:
    """Whole NumPy arrays. Where processes hold parts of one, all of them must call this."""

    def fetch(array: jax.Array) -> np.ndarray:
        if array.is_fully_addressable or array.is_fully_replicated:
            return np.asarray(array)
        return multihost_utils.process_allgather(array, tiled=True)

    return jax.tree.map(fetch, tree)

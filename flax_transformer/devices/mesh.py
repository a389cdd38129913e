"""Where arrays lie: a batch's rows are split over all devices, and on request the weights too.

The step is written for one device. Given these layouts, XLA adds the communication.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from flax_transformer.data.batches import Batch

AXIS = "devices"


@dataclass(frozen=True)
class Placement:
    mesh: Mesh
    shard_weights: bool = False

    @classmethod
    def on(cls, devices: Sequence[Any], shard_weights: bool) -> Self:
        return cls(Mesh(np.array(devices), (AXIS,)), shard_weights)

    @property
    def everywhere(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def by_rows(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(AXIS))

    def of_weight(self, shape: tuple[int, ...]) -> NamedSharding:
        """A matrix is split along its longest side that the devices divide; the rest is copied."""
        even = [axis for axis, size in enumerate(shape) if size % self.mesh.size == 0]
        if not self.shard_weights or len(shape) < 2 or not even:
            return self.everywhere
        axis = max(even, key=shape.__getitem__)
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, AXIS))

    def whole(self, tree: Any) -> Any:
        """Inside a compiled function: a full copy on every device."""
        return jax.lax.with_sharding_constraint(tree, self.everywhere)

    def like_weights(self, tree: Any) -> Any:
        """Inside a compiled function: laid out as the weights are."""
        layouts = jax.tree.map(lambda leaf: self.of_weight(leaf.shape), tree)
        return jax.lax.with_sharding_constraint(tree, layouts)

    def sum_over_rows(self, loss: Callable[..., Array], weights: Any, rows: Any) -> Array:
        """`loss(weights, rows)` on each device's own rows, added up.

        Left to itself, XLA gives every device all rows when the loss cuts them into chunks.
        """
        if self.mesh.size == 1:
            return loss(weights, rows)
        each = jax.shard_map(
            lambda *arguments: loss(*arguments)[None],
            mesh=self.mesh,
            in_specs=(PartitionSpec(), PartitionSpec(AXIS)),
            out_specs=PartitionSpec(AXIS),
            check_vma=False,
        )
        return each(weights, rows).sum()

    def put_state(self, state: Any, donated: bool = True) -> Any:
        """Process 0's arrays, from its host to the devices of all."""

        def put(array: np.ndarray) -> jax.Array:
            if jax.process_count() > 1:
                array = multihost_utils.broadcast_one_to_all(array)
            return _put(np.asarray(array), self.of_weight(array.shape), donated)

        return jax.tree.map(put, state)

    def put_batch(self, batch: Batch) -> Batch:
        """Each process takes its own devices' rows."""
        return jax.tree.map(lambda rows: _put(rows, self.by_rows), batch)


def to_host(tree: Any) -> Any:
    """Whole NumPy arrays. Where processes hold parts of one, all of them must call this."""

    def fetch(array: jax.Array) -> np.ndarray:
        if array.is_fully_addressable or array.is_fully_replicated:
            return np.asarray(array)
        return multihost_utils.process_allgather(array, tiled=True)

    return jax.tree.map(fetch, tree)


def _put(array: np.ndarray, layout: NamedSharding, donated: bool = True) -> jax.Array:
    """A CPU may share the array's memory, so what a step writes over is copied first."""
    own = np.array if donated else np.asarray
    return jax.make_array_from_callback(array.shape, layout, lambda part: own(array[part]))

"""Flax's side: the step of `train` and the search of `translate`, on one device."""

from dataclasses import replace

import jax

from flax_transformer.data.batches import Batch, Position
from flax_transformer.data.packing import Shape
from flax_transformer.devices.hardware import detect
from flax_transformer.devices.memory import explaining_memory
from flax_transformer.devices.process import tune_process
from flax_transformer.fast.search.buckets import search_all
from flax_transformer.fast.training.feed import Ready
from flax_transformer.fast.training.memory import LESS_MEMORY
from flax_transformer.fast.training.stepper import Stepper
from flax_transformer.interop.twin import from_torch, to_torch
from flax_transformer.model import Transformer
from flax_transformer.parity.speed.workload import Ids, Weights, Workload
from flax_transformer.training.state import init_state


class FlaxSide:
    def __init__(self, work: Workload) -> None:
        tune_process()
        self.work = work
        state = init_state(from_torch(work.model, work.weights), work.train)
        self.stepper = Stepper(work.model, work.train, replace(detect(), count=1), state)

    def describe(self) -> str:
        return f"jax {jax.__version__}, {self.work.train.precision}"

    def warm_up(self) -> None:
        """Compile the step for the shapes that it has not met yet."""
        for shape in map(_shape, self.work.one_of_each_shape()):
            if shape not in self.stepper.compiled:
                self.stepper.compile(shape)

    @explaining_memory(LESS_MEMORY)
    def train(self, steps: list[int], total: int) -> list[float]:
        losses = []
        for step in steps:
            batch = self.work.batch(step)
            shape = _shape(batch)
            sent = self.stepper.placement.put_batch(batch, shape.rows)
            ready = Ready(sent, shape, pairs=0, tokens=0, after=Position())
            losses.append(self.stepper.step(ready, step / total).loss)
        jax.block_until_ready(self.stepper.state)
        return [float(loss) for loss in jax.device_get(losses)]

    def device_peak_bytes(self) -> int | None:
        return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")

    def weights(self) -> Weights:
        return to_torch(self.work.model, self.stepper.fetch()[1])

    def prepare_decoding(self, weights: Weights, sources: list[Ids]) -> list[Ids]:
        self.params = jax.device_put(from_torch(self.work.model, weights))
        return self.decode(sources)  # compiles

    def decode(self, sources: list[Ids]) -> list[Ids]:
        found = search_all(Transformer(self.work.model), self.params, sources, self.work.search)
        return [list(best.ids) for (best,) in found]


def _shape(batch: Batch) -> Shape:
    return Shape(len(batch.src), batch.src.shape[1], batch.tgt.shape[1])

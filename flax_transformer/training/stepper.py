"""The training state on its devices, and the compiled steps that move it on.

With several processes, all must run the same programs in the same order. So process 0 announces
each compile, step, skipped batch, freeze and fetch, and the others repeat it in `obey`.
"""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from flax_transformer.config import ModelConfig, TrainConfig
from flax_transformer.data.batches import Batch, Batches, Position, fill_batch, read_from
from flax_transformer.data.concatenation import Concatenation
from flax_transformer.data.packing import Shape
from flax_transformer.data.tokenizing.tokens import TokenizedPairs
from flax_transformer.devices import hardware, hosts
from flax_transformer.devices.memory import (
    check_fits,
)
from flax_transformer.devices.mesh import Placement, to_host
from flax_transformer.errors import warn
from flax_transformer.model import Transformer
from flax_transformer.model.fast_paths import FastPaths
from flax_transformer.model.weights import Params
from flax_transformer.training.lora import merged
from flax_transformer.training.step import StepMetrics, TrainState, blank_weights, train_step

PREFETCH = 2  # batches
LESS_MEMORY = (
    "add --remat, or start a run with a lower --batch-tokens or a higher --accumulate, or else a "
    "lower --embed-dim, --num-layers or --max-length"
)


class Ready(NamedTuple):
    """A batch on the devices."""

    batch: Batch
    shape: Shape
    pairs: int
    tokens: int
    after: Position


def training_model(sizes: ModelConfig, config: TrainConfig) -> Transformer:
    """The model with the precision and the fast paths that suit this device."""
    dtype = hardware.compute_dtype(config.precision)
    fused = config.fused_attention and hardware.has_cudnn(dtype, sizes.head_width)
    rounded = hardware.rounds_products(config.precision)
    laid_out = hardware.on_cpu() and sizes.embed_dim > hardware.EIGEN_UP_TO
    fast = FastPaths("cudnn" if fused else None, config.remat, rounded, laid_out=laid_out)
    return Transformer(sizes, dtype, fast)


class Stepper:
    def __init__(
        self,
        model: Transformer,
        config: TrainConfig,
        state: TrainState,
        stop: list[int] | None = None,
        devices: Sequence[Any] | None = None,
        concatenation: Concatenation | None = None,
    ) -> None:
        """A signal's number in any process's `stop` reaches the `stop` of all."""
        self.model, self.config, self.concatenation = model, config, concatenation
        self.stop = [] if stop is None else stop
        self.placement = Placement.on(devices or jax.devices(), config.shard_weights)
        self.compiled: dict[Shape, jax.stages.Compiled] = {}
        hosts.exchange()
        self.state = self.placement.put_state(state)
        self.frozen: Params | None = None

    def freeze(self, weights: Params) -> None:
        """Hold the weights that LoRA updates, for compiles and steps until the next `fetch`."""
        self.announce("freeze")
        self.frozen = self.placement.put_state(weights, donated=False)

    def feed(
        self, pairs: TokenizedPairs, batches: Batches, start: Position
    ) -> Generator[Ready, None, None]:
        """Batches without end. A thread packs the next ones and sends them to the devices."""
        layouts = read_from(batches, start)

        def prepare() -> Ready:
            layout, after = next(layouts)
            layout = layout._replace(shape=self.padded(layout.shape))
            batch = fill_batch(pairs, layout, self.model.config)
            counts = batch.count_pairs(), batch.count_tokens()  # the corpus's, as epochs count them
            if self.concatenation:
                longer = self.concatenation(pairs, layout, [self.config.seed, *after])
                batch = fill_batch(*longer, self.model.config)
            return Ready(self.placement.put_batch(batch), layout.shape, *counts, after)

        with ThreadPoolExecutor(1) as thread:
            ahead = deque(thread.submit(prepare) for _ in range(PREFETCH))
            while True:
                ahead.append(thread.submit(prepare))
                yield ahead.popleft().result()

    def padded(self, shape: Shape) -> Shape:
        """Only empty rows are added, so the number of devices changes no batch and no mask."""
        multiple = self.placement.mesh.size * self.config.accumulate
        return shape._replace(rows=-(-shape.rows // multiple) * multiple)

    def step(self, ready: Ready, progress: float) -> StepMetrics:
        """On a GPU, this returns once the step is queued."""
        self.announce("step", progress)
        program = self.compiled[ready.shape]
        self.state, metrics = program(self.state, ready.batch, np.float32(progress), self.frozen)
        return metrics

    def fetch(self) -> tuple[TrainState, Params]:
        """The state and the model's whole weights, as NumPy arrays.

        LoRA's merged weights replace the frozen ones, since a validation leaves no room for both.
        """
        self.announce("fetch")
        state, frozen, self.frozen = to_host(self.state), self.frozen, None
        return state, to_host(merged(frozen, self.state.params)) if frozen else state.params

    def obey(self, feed: Iterator[Ready]) -> None:
        while True:
            match self._exchange(()):
                case ["compile", *shape]:
                    self.compile(Shape(*shape))
                case ["step", progress]:
                    self.step(next(feed), progress)
                case ["skip"]:
                    next(feed)
                case ["freeze"]:
                    self.freeze(blank_weights(self.model))
                case ["fetch"]:
                    self.fetch()
                case ["finish"]:
                    return

    def announce(self, *order: Any) -> None:
        if jax.process_index() == 0:
            self._exchange(order)

    def _exchange(self, order: tuple) -> list[Any]:
        """Process 0's order."""
        orders, stops = zip(*hosts.exchange([order, self.stop]), strict=True)
        if not self.stop:
            self.stop += next(filter(None, stops), [])
        return orders[0]

    def compile(self, shape: Shape) -> None:
        self.announce("compile", *shape)
        rows, source, target = shape
        layout, widths = self.placement.by_rows, (source, target, target, source, target)
        batch = Batch(*(jax.ShapeDtypeStruct((rows, n), np.int32, sharding=layout) for n in widths))
        arguments = self.config, self.state, batch, np.float32(0), self.placement, self.frozen
        options = hardware.step_options(self.model.config.embed_dim, self.model.fast.bf16_products)
        try:
            program = train_step.lower(self.model, *arguments).compile(options)
        except (RuntimeError, ValueError) as error:
            if not self.model.fast.kernel:
                raise
            cause = str(error).strip().rpartition("\n")[2][:200]
            warn(f"cuDNN's attention does not compile ({cause!r}); using our own")
            self.model = self.model.clone(fast=replace(self.model.fast, kernel=None))
            program = train_step.lower(self.model, *arguments).compile(options)
        if memory := program.memory_analysis():
            needed = memory.argument_size_in_bytes + memory.temp_size_in_bytes
            sharing = len(self.placement.mesh.local_devices) if hardware.on_cpu() else 1
            check_fits(needed * sharing, LESS_MEMORY)
        self.compiled[shape] = program

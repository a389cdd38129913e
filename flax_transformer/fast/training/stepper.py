"""The training state on its devices, and the compiled steps that move it on.

With several processes, all must run the same programs in the same order. So process 0 announces
what it is about to do, and the others repeat it in `obey`.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from flax_transformer.config import ModelConfig, TrainConfig
from flax_transformer.data.packing import Shape
from flax_transformer.devices import hosts
from flax_transformer.devices.hardware import Hardware
from flax_transformer.devices.memory import spare_memory
from flax_transformer.devices.mesh import Placement, to_host
from flax_transformer.errors import note
from flax_transformer.fast.training.compiling import compile_step, kernel_works
from flax_transformer.fast.training.feed import Ready, feed
from flax_transformer.model import Transformer
from flax_transformer.model.weights import Params
from flax_transformer.training.state import TrainState, blank_state, blank_weights, weights_of
from flax_transformer.training.step import StepMetrics


class Stepper:
    """Every process makes one at the same time, and all get process 0's `state`.

    `frozen` loads the weights that LoRA updates. A signal's number in any process's `stop`
    reaches the `stop` of all.
    """

    def __init__(
        self,
        model: ModelConfig,
        config: TrainConfig,
        hardware: Hardware,
        state: TrainState | None,
        frozen: Callable[[], Params] | None = None,
        stop: list[int] | None = None,
    ) -> None:
        self.model, self.config = Transformer(model, hardware.dtype(config.precision)), config
        self.stop = [] if stop is None else stop
        self.compiled: dict[Shape, jax.stages.Compiled] = {}
        # All processes must choose the same step, so they plan for the smallest device.
        self.hardware = replace(hardware, memory=min(hosts.exchange(hardware.memory)))
        self.placement = Placement.on(jax.devices()[: hardware.count], config.shard_weights)
        self.feed = partial(feed, model, config, self.placement)
        self.state = state or blank_state(model, config)  # on the host, until `_load`
        # A process that follows starts with blanks, which the weights of process 0 then fill.
        self._read_frozen = frozen if frozen and state else partial(blank_weights, model)
        self._frozen: Params | None = None
        self._is_loaded = False
        self._sparing = spare_memory if config.lora else nullcontext

    def compile(self, shape: Shape) -> None:
        """`step` does this by itself for a shape that is new."""
        self._load()
        self._announce("compile", *shape)
        model, config = self.model.config, self.config
        if self.hardware.has_cudnn(config.precision, model.head_width) and config.fused_attention:
            works = kernel_works("cudnn", model, shape.target, shape.source)
            config = replace(config, fused_attention=all(hosts.exchange(works)))
        plan, self.compiled[shape] = compile_step(
            self.hardware, model, config, self.placement, shape, self.state, self._frozen
        )
        if (plan.model.fast.remat, plan.pieces) != (config.remat, 1):
            cut = f" and {plan.pieces} micro-batches" if plan.pieces > 1 else ""
            note(f"to fit the memory, a step uses --remat{cut}; the losses stay the same")

    def step(self, ready: Ready, progress: float) -> StepMetrics:
        """On a GPU, this returns as soon as the step is queued."""
        self._load()
        if ready.shape not in self.compiled:
            self.compile(ready.shape)
        self._announce("step", progress, *ready.after)
        program = self.compiled[ready.shape]
        self.state, metrics = program(self.state, ready.batch, np.float32(progress), self._frozen)
        return metrics

    def fetch(self) -> tuple[TrainState, Params]:
        """The state and the model's whole weights, as NumPy arrays."""
        self._load()
        self._announce("fetch")
        with self._sparing():
            state = to_host(self.state)
            weights = (
                to_host(weights_of(self.state, self._frozen)) if self._frozen else state.params
            )
            # Validation puts all weights on one device, so ours may have to make way for them.
            size = sum(each.nbytes for each in jax.tree.leaves(weights))
            if self._frozen or size > self.hardware.memory / 2:
                self.state, self._frozen, self._is_loaded = state, None, False
        return state, weights

    def finish(self) -> None:
        self._announce("finish")

    def obey(self, batches: Iterator[Ready]) -> None:
        """In every process but the first: do as that one does, until it finishes."""
        while True:
            match self._exchange(()):
                case ["load"]:
                    self._load()
                case ["compile", *shape]:
                    self.compile(Shape(*shape))
                case ["step", progress, *after]:
                    self.step(next(each for each in batches if [*each.after] == after), progress)
                case ["fetch"]:
                    self.fetch()
                case ["finish"]:
                    return

    def _load(self) -> None:
        """Put the state and any frozen weights on the devices, unless they are there."""
        if self._is_loaded:
            return
        with self._sparing():
            frozen = self._read_frozen() if self.config.lora else None
            self._announce("load")  # only now, since the others must hear if reading fails
            self.state = self.placement.put_state(self.state)
            self._frozen, self._is_loaded = self.placement.put_state(frozen, donated=False), True
            del frozen

    def _announce(self, *order: Any) -> None:
        if jax.process_index() == 0:
            self._exchange(order)

    def _exchange(self, order: tuple) -> list[Any]:
        """Process 0's order."""
        orders, stops = zip(*hosts.exchange([order, self.stop]), strict=True)
        if not self.stop:
            self.stop += next(filter(None, stops), [])
        return orders[0]

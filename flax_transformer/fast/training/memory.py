"""How much of each device's memory a training step needs, and how to make it fit."""

import math
from typing import NamedTuple

from flax_transformer.config import STATE_BYTES, ModelConfig, TrainConfig
from flax_transformer.data.packing import Shape
from flax_transformer.devices.hardware import Hardware
from flax_transformer.devices.memory import check_fits
from flax_transformer.model.counts import activation_bytes, count_parameters

LORA_BYTES = 8  # for each parameter: the frozen weight and the merged one
LESS_MEMORY = (
    "add --shard-weights if there are several devices, or start a run with a lower --embed-dim, "
    "--num-layers, --max-length or --batch-tokens"
)


class Saving(NamedTuple):
    """A way to save memory that leaves the losses as they are."""

    remat: bool
    pieces: int


def step_bytes(hardware: Hardware, model: ModelConfig, config: TrainConfig, shape: Shape) -> int:
    """About what a step needs on each device, in the form that `train` would give it."""
    return estimate(
        hardware, model, config, shape, savings_to_try(hardware, model, config, shape)[0]
    )


def savings_to_try(
    hardware: Hardware, model: ModelConfig, config: TrainConfig, shape: Shape
) -> list[Saving]:
    """The fastest first, of those that should fit. If none should, the smallest alone."""
    rows = math.ceil(shape.rows / hardware.count / config.accumulate)
    savings = [] if config.remat else [Saving(remat=False, pieces=1)]
    savings += [Saving(True, 2**doublings) for doublings in range((rows - 1).bit_length() + 1)]
    fitting = [
        each
        for each in savings
        if estimate(hardware, model, config, shape, each) <= hardware.memory
    ]
    return fitting or savings[-1:]


def estimate(
    hardware: Hardware, model: ModelConfig, config: TrainConfig, shape: Shape, saving: Saving
) -> int:
    rows = math.ceil(shape.rows / hardware.count / config.accumulate / saving.pieces)
    return STATE_BYTES * count_parameters(model) + activation_bytes(model, (rows, *shape[1:]), 4)


def check_state_fits(
    hardware: Hardware, model: ModelConfig, config: TrainConfig, fine_tuning: bool
) -> None:
    """On a CPU, refuse a model before its weights are made: the system would kill the process."""
    if hardware.on_cpu:
        each = LORA_BYTES if config.lora else STATE_BYTES
        offers_lora = fine_tuning and not config.lora
        remedy = f"train with --lora 16, or {LESS_MEMORY}" if offers_lora else LESS_MEMORY
        check_fits(each * count_parameters(model), remedy)

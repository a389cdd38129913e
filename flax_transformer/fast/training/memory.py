"""How much of each device's memory a training step needs, and how to make it fit."""

import math
from typing import NamedTuple

import numpy as np

from flax_transformer.config import STATE_BYTES, ModelConfig, TrainConfig
from flax_transformer.data.packing import Shape
from flax_transformer.devices.hardware import Hardware
from flax_transformer.devices.memory import check_fits
from flax_transformer.fast.training.loss import count_chunks
from flax_transformer.model.counts import count_parameters

LORA_BYTES = 8  # for each parameter: the frozen weight and the merged one
LESS_MEMORY = (
    "add --shard-weights if there are several devices, or start a run with a lower --embed-dim, "
    "--num-layers, --max-length or --batch-tokens"
)


class Form(NamedTuple):
    """A way to compute a step. All give the same losses."""

    remat: bool
    pieces: int  # of each micro-batch
    bytes: int  # on each device, by `estimate`


def forms_to_try(
    hardware: Hardware, model: ModelConfig, config: TrainConfig, shape: Shape
) -> list[Form]:
    """The fastest first, of those that should fit. If none should, the smallest alone."""
    rows = math.ceil(shape.rows / hardware.count / config.accumulate)
    choices = [] if config.remat else [(False, 1)]
    choices += [(True, 2**doublings) for doublings in range((rows - 1).bit_length() + 1)]
    forms = [Form(*each, estimate(hardware, model, config, shape, *each)) for each in choices]
    fitting = [form for form in forms if form.bytes <= hardware.memory]
    return fitting or [min(forms, key=lambda form: form.bytes)]


def estimate(
    hardware: Hardware,
    model: ModelConfig,
    config: TrainConfig,
    shape: Shape,
    remat: bool,
    pieces: int,
) -> int:
    """Bytes on each device. `make gpu-compile` holds this to the compiler's count."""
    rows = math.ceil(shape.rows / hardware.count / config.accumulate / pieces)
    value_bytes = np.dtype(hardware.dtype(config.precision)).itemsize
    fused = config.fused_attention and hardware.has_cudnn(config.precision, model.head_width)
    kept, working = _row_values(model, shape, remat, fused and not model.inner_rate)

    # The sizes below are in bytes of float32.
    shards = hardware.count if config.shard_weights else 1
    weights = 4 * count_parameters(model) / shards
    table = 4 * model.num_outputs * model.embed_dim
    tokens = rows * shape.target
    logits = 4 * model.num_outputs * tokens / count_chunks(tokens)

    if config.lora:
        state, gradients, loss = weights, 0.0, 2 * logits + table / 2
    else:
        state = 3 * weights  # with the optimizer's two moments
        # Without remat, the gradients mostly take the place of values that they free.
        gradients = weights if remat else weights / 2
        if config.accumulate * pieces > 1:
            gradients += weights
        loss = 2 * logits + (3.5 if shards > 1 else 2.5) * table  # its gradients, and its copies
    backward = gradients + rows * kept * value_bytes + max(rows * working * value_bytes, loss)
    update = 2 * weights if config.optimizer == "muon" and not config.lora else gradients
    return round(state + max(backward, update))


def _row_values(model: ModelConfig, shape: Shape, remat: bool, fused: bool) -> tuple[float, float]:
    """How many values the backward pass keeps for one row, and how many more it works on."""
    _, source, target = shape
    width, heads = model.embed_dim, model.num_heads

    def attention(queries: int, keys: int, has_bias: bool) -> float:
        """Its input before and after the norm, Q, K, V, the heads, and arrays of all scores."""
        of_scores = 3 if model.inner_rate else 2
        if fused:  # it keeps none, but the gradient of a bias has their size
            of_scores = 1 if has_bias else 0
        return (4 * queries + 2 * keys) * width + of_scores * heads * queries * keys

    relative = model.positions == "relative"
    feed_forward = 2 * width + (3 if model.gated else 1.5) * model.hidden_dim
    encoder = attention(source, source, relative) + source * feed_forward
    decoder = attention(target, target, relative) + attention(target, source, False)
    decoder += target * feed_forward
    working = max(source, target) * feed_forward
    if not remat:
        return model.num_layers * encoder + model.decoder_layers * decoder, working
    # Each layer keeps its input, and a decoder layer also the source's keys and values.
    inputs = model.num_layers * source + model.decoder_layers * (target + 2 * source)
    return inputs * width, max(encoder, decoder) + working


def check_state_fits(
    hardware: Hardware, model: ModelConfig, config: TrainConfig, fine_tuning: bool
) -> None:
    """On a CPU, refuse a model before its weights are made: the system would kill the process."""
    if hardware.on_cpu:
        each = LORA_BYTES if config.lora else STATE_BYTES
        offers_lora = fine_tuning and not config.lora
        remedy = f"train with --lora 16, or {LESS_MEMORY}" if offers_lora else LESS_MEMORY
        check_fits(each * count_parameters(model), remedy)

"""Real tokens a second in training, beside a tutorial's PyTorch and tuned PyTorch."""

import statistics
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from flax_transformer.jobs.prepare import prepare
from flax_transformer.jobs.request import Request

from benchmarks import stepping
from benchmarks.harness import SIZES, Spread, for_peers, peer, ratio, table_of, take_turns
from benchmarks.timing import per_second
from flax_transformer.config import CLASSIC_FORM
from flax_transformer.data.batches import Position
from flax_transformer.devices.hardware import detect
from flax_transformer.devices.speed import training_rate
from flax_transformer.fast.model import FastTransformer
from flax_transformer.fast.products import bf16_matmul
from flax_transformer.fast.training.compiling import training_model
from flax_transformer.fast.training.stepper import Stepper
from flax_transformer.model import init_params
from flax_transformer.model.counts import training_flops
from flax_transformer.training.state import init_state

PEERS = ("tutorial", "tuned", "compiled")
# AdamW on every side, so that all do the same arithmetic. Size 128 is the exception.
RECIPE = {"optimizer": "adamw", "lr": 3e-4, "dropout": 0.1, "max_length": 128, "epochs": 10}
RECIPE |= CLASSIC_FORM  # which every peer has
SLOTS = {"cpu": 4096, "gpu": 32_768}  # in a batch
FIVE_MINUTES = {"optimizer": "muon", "batch_tokens": 1536}  # PyTorch keeps to the cheaper AdamW


def settings_for(size: str) -> dict[str, Any]:
    usual = SIZES[size] | RECIPE | {"batch_tokens": SLOTS[jax.default_backend()]}
    return usual | FIVE_MINUTES if size == "128" else usual


def compare(
    data: Any, size: str, python: str, rounds: int, seconds: float, peers: Sequence[str]
) -> dict[str, Any]:
    """`data` is a corpus as `train` takes it. Each turn takes whole steps for `seconds`.

    We and tuned PyTorch take bf16 if the device has it. On such a CPU both also run in float32.
    """
    chosen, bf16 = settings_for(size), detect().precision("auto") == "bf16"
    prepared = prepare(Request([data], [], chosen), training_rate(detect()))
    config, lengths = prepared.train, prepared.pairs.lengths
    hardware = replace(detect(), count=1)  # as the peers have
    model = training_model(hardware, prepared.model, config)
    configs = {"ours": config}
    if model.fast.kernel:
        configs["ours without cuDNN"] = replace(config, fused_attention=False)
    if model.fast.bf16_products:
        configs["ours, float32"] = replace(config, precision="float32")

    with ExitStack() as stack:
        pytorch = partial(peer, python, "trainers", **for_peers(prepared))
        tuned = partial(pytorch, "Tuned", slots=config.batch_tokens)
        starts = {
            "tutorial": partial(pytorch, "Tutorial"),
            "tuned": partial(tuned, bf16=bf16),
            "compiled": partial(tuned, bf16=bf16, compiled=True),
        }
        starts = {name: starts[name] for name in peers}
        if model.fast.bf16_products and "tuned" in peers:
            starts["tuned, float32"] = tuned
        calls = {name: stack.enter_context(start()) for name, start in starts.items()}
        compiling = {name: call("warm_up") for name, call in calls.items()}
        turns = {name: partial(call, "turn", seconds) for name, call in calls.items()}
        for name, each in configs.items():
            stepper = Stepper(prepared.model, each, hardware, init_state(init_params(model), each))
            feed = stepper.feed(prepared.pairs, prepared.batches, Position())
            stack.enter_context(closing(feed))
            compiling[name] = stepping.warm_up(stepper, feed, prepared.batches.shapes)
            turns[name] = partial(stepping.speed, stepper, feed, seconds)
        speeds = take_turns(turns | {"matmul": _matmul_timer(model)}, rounds)

    against = {name: ratio(speeds["ours"], speeds[name]) for name in calls}
    if "tuned, float32" in speeds:
        against["both in float32"] = ratio(speeds["ours, float32"], speeds["tuned, float32"])
    return {
        "matmul_flops_per_second": speeds.pop("matmul"),
        "tokens_per_second": speeds,
        "precision": detect().precision("auto"),
        "attention": model.fast.kernel or "own",
        "compile_seconds": compiling,
        "model_flops_per_token": training_flops(prepared.model, lengths) / int(lengths.sum()),
        "mean_sentence_tokens": float(lengths.mean()),
        "against": against,
    }


def _matmul_timer(model: FastTransformer) -> partial[float]:
    """A function that measures the FLOP/s of large matrix products in the model's precision."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jax.device_put(np.random.default_rng(0).random((side, side), np.float32))
    matrix = matrix.astype(model.dtype)
    product = (
        jax.jit(bf16_matmul if model.fast.bf16_products else jax.numpy.matmul)
        .lower(matrix, matrix)
        .compile()
    )

    def multiply() -> int:
        product(matrix, matrix).block_until_ready()
        return 2 * side**3

    return partial(per_second, multiply, 2)


def report(results: dict[str, dict[str, Any]]) -> str:
    def row(name: str, result: dict[str, Any]) -> dict[str, str]:
        speed = statistics.median(result["tokens_per_second"]["ours"])
        rates = (
            speed * result["model_flops_per_token"],
            np.median(result["matmul_flops_per_second"]),
        )
        compiling = result["compile_seconds"]
        return {
            "training": f"{name}, {result['precision']}",
            "our tokens/s": f"{speed:,.0f}",
            **{it: Spread(*spread).show() for it, spread in result["against"].items()},
            "GFLOP/s: ours, a large product's": ", ".join(f"{it / 1e9:,.0f}" for it in rates),
            **{
                f"{it}: compiling": f"{compiling[it]:.0f} s"
                for it in ("ours", "compiled")
                if it in compiling
            },
        }

    return table_of([row(*item) for item in results.items()])

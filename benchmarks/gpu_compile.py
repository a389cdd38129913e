"""`make gpu-compile`: compile what `train` and `translate` would run on a GPU, with no GPU.

Nothing is executed. It exits with 1 if a program has lost a property that it should have.
"""

import argparse
import os
import sys
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import gpu_compiler
from benchmarks.harness import table_of
from flax_transformer.config import ModelConfig, Request, SearchConfig, TrainConfig
from flax_transformer.data.packing import Shape, choose_shape
from flax_transformer.devices.cards import CARDS
from flax_transformer.devices.hardware import Hardware, without_tf32
from flax_transformer.devices.mesh import Placement
from flax_transformer.errors import note
from flax_transformer.fast.search import buckets, continuous
from flax_transformer.fast.training.compiling import bytes_needed, compile_step
from flax_transformer.fast.training.feed import padded
from flax_transformer.fast.training.memory import estimate
from flax_transformer.fast.training.step import StepPlan, train_step
from flax_transformer.jobs.job import Job
from flax_transformer.jobs.resolve import new_job
from flax_transformer.jobs.sizing import Sizing
from flax_transformer.jobs.start import DEFAULT_CORPUS
from flax_transformer.model import Transformer, create_model
from flax_transformer.model.counts import count_parameters
from flax_transformer.training.state import blank_state, blank_weights

ESTIMATE_TOLERANCE = 0.25
WORKSPACE = 50e6  # bytes for cuBLAS, which `plan` leaves out and only a tiny model notices
MUON_SHARE = 0.1  # of the products' time, at most, for a model of `base` size or more
VOCAB = 32_000  # what `train` learns from any large corpus
CORPUS_PAIRS = {"base": 400_000, "big": 4_000_000, "t5": 100_000, "nllb": 100_000}
# The shapes of t5-small and NLLB-200 3.3B.
PRETRAINED = {
    "t5": create_model(
        32_128, 32_128, positions="relative", norm="rms", bias=False, scale_embeddings=False
    ).config,
    "nllb": create_model(
        256_206, 256_206, embed_dim=2048, num_layers=24, num_heads=16, positions="fairseq"
    ).config,
}


class Case(NamedTuple):
    model: str
    card: str
    devices: int = 1
    options: dict[str, Any] | None = None  # of `train`
    search: bool = False


CASES = {
    "default-t4": Case("default", "t4"),
    "default-h100": Case("default", "h100"),
    "base-h100": Case("base", "h100"),
    "big-h100": Case("big", "h100"),
    "big-t4": Case("big", "t4"),
    "big-8": Case("big", "h100", 8),
    "big-8-sharded": Case("big", "h100", 8, {"shard_weights": True}),
    "base-8-accumulated": Case("base", "h100", 8, {"accumulate": 2}),
    "lora-t4": Case("t5", "t4", 1, {"lora": 16}),
    "lora-h100": Case("t5", "h100", 1, {"lora": 16}),
    "nllb-8-sharded": Case("nllb", "l4", 8, {"shard_weights": True}),
    "search-t4": Case("base", "t4", search=True),
    "search-h100": Case("base", "h100", search=True),
}

Result = tuple[dict[str, str], dict[str, bool]]  # a row of the table, and each property


@cache
def default_job(hardware: Hardware) -> Job:
    return new_job(Request.of(DEFAULT_CORPUS), hardware)


def chosen_by_train(case: Case, hardware: Hardware) -> tuple[ModelConfig, TrainConfig, Shape]:
    """A large corpus is known to `train`'s rules by its lengths alone, so only those are made."""
    job = default_job(hardware)
    if case.model == "default":
        return job.model, job.train, job.batches.shapes[0]
    lengths = np.random.default_rng(0).integers(10, 51, (CORPUS_PAIRS[case.model], 2), np.int32)
    sizing = Sizing(Request(), TrainConfig(epochs=20), lengths)
    form = replace(job.model, src_vocab_size=VOCAB, tgt_vocab_size=VOCAB, output_vocab_size=None)
    model = PRETRAINED.get(case.model) or sizing.largest_model(form)
    model = replace(model, dropout=sizing.dropout(model), inner_dropout=0.0)
    optimizer = "adamw" if case.model in PRETRAINED else job.train.optimizer
    config = replace(job.train, optimizer=optimizer, **case.options or {})  # type: ignore[arg-type]
    return model, config, choose_shape(lengths, sizing.batch_tokens(model), config.accumulate)


def placed(arrays: Any, placement: Placement) -> Any:
    def describe(array: Any) -> jax.ShapeDtypeStruct:
        layout = placement.of_weight(array.shape)
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=layout)

    return jax.tree.map(describe, arrays)


def check_step(case: Case, hardware: Hardware, devices: list[Any]) -> Result:
    model, config, shape = chosen_by_train(case, hardware)
    shape = padded(shape, case.devices, config)
    placement = Placement.on(devices, config.shard_weights)
    state = placed(blank_state(model, config), placement)
    frozen = placed(blank_weights(model), placement) if config.lora else None
    plan, program = compile_step(hardware, model, config, placement, shape, state, frozen)

    text, needed = program.as_text() or "", bytes_needed(program)
    planned = estimate(hardware, model, config, shape, plan.model.fast.remat, plan.pieces)
    fused = gpu_compiler.cudnn_attentions(text)
    attentions = model.num_layers + 2 * model.decoder_layers
    share = muon_share(plan, program, hardware)
    transfers = [each for each in gpu_compiler.transfers(text) if each.size > 4]  # not the scalars
    sent = Counter[str]()
    for each in transfers:
        sent[each.kind] += each.size
    sums = [each for each in transfers if "reduce" in each.kind]
    weights = 4 * count_parameters(model)

    allowed = max(ESTIMATE_TOLERANCE * needed, WORKSPACE)
    properties = {
        "it fits the card": needed <= hardware.memory,
        "`plan` is within 25% of its memory": abs(planned - needed) <= allowed,
        "cuDNN has every attention in bf16": fused == (attentions if hardware.has_bf16 else 0),
        "Muon takes under a tenth of the products": share < MUON_SHARE or case.model == "default",
    }
    if case.devices > 1:
        summed = sent["all-reduce"] + case.devices * sent["reduce-scatter"]
        properties |= {
            "each gradient is summed once": abs(summed / weights - 1) < 0.01,
            "gradients are summed in float32": {each.dtype for each in sums} == {"f32"},
        }
    if config.shard_weights:
        # Each kernel is gathered in bf16 for its product and for its gradient, and Muon adds none.
        properties["Muon gathers nothing"] = sent["all-gather"] < 1.01 * weights
    else:
        properties["no sum is inside a loop"] = not any(each.in_loop for each in sums)
    savings = ["remat"] if plan.model.fast.remat else []
    savings += [f"{plan.pieces} micro-batches"] if plan.pieces > 1 else []
    return {
        "parameters": f"{weights / 4e6:,.0f}M",
        "batch": f"{shape.rows} × ({shape.source} + {shape.target})",
        "to fit": ", ".join(savings),
        "GB a device": f"{needed / 1e9:.2f}",
        "`plan` says": f"{planned / 1e9:.2f}",
        "cuDNN": f"{fused} of {attentions}",
        "Muon": f"{share:.0%}" if share else "",
        "MB in collectives": ", ".join(f"{kind} {size / 1e6:,.0f}" for kind, size in sent.items()),
    }, properties


def muon_share(plan: StepPlan, program: jax.stages.Compiled, hardware: Hardware) -> float:
    """Of the time in products. On a card that has bf16, float32 runs at half its rate at best."""
    arguments = jax.tree.map(
        lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype), program.args_info[0]
    )
    cost = Counter[bool]()
    jaxpr = jax.make_jaxpr(partial(train_step, plan))(*arguments).jaxpr
    for (is_muon, dtype), flops in gpu_compiler.product_flops(jaxpr).items():
        cost[is_muon] += 2 * flops if hardware.has_bf16 and dtype == "float32" else flops
    return cost[True] / cost.total()


def check_search(case: Case, hardware: Hardware, devices: list[Any]) -> Result:
    """Beam search for thousands of sentences of up to 64 tokens."""
    config, search, sentences, width = chosen_by_train(case, hardware)[0], SearchConfig(), 4096, 64
    params, room = blank_weights(config), search.output_limit(config, width)
    model = buckets.search_model(hardware, Transformer(config), search, sentences, params)
    shape = buckets.search_shape(hardware, config, search, sentences, width, room)
    arrivals = continuous.as_requests([], shape.rows // continuous.TURNOVER, width, config)
    state = continuous.state_shapes(model, shape, params)
    arrays = placed((params, state, arrivals, arrivals.limit, np.int32(0)), Placement.on(devices))
    with without_tf32(hardware):
        program = continuous.admit_and_search.lower(model, shape, *arrays, 1.0).compile()
    needed = bytes_needed(program)
    return {
        "parameters": f"{count_parameters(config) / 1e6:,.0f}M",
        "batch": f"{shape.rows} × beam {shape.beam}",
        "GB a device": f"{needed / 1e9:.2f}",
    }, {
        "it fits the card": needed <= hardware.memory,
        "it never calls back to the host": "callback" not in (program.as_text() or ""),
    }


def cpu_seconds() -> float:
    """With those of the assemblers that the compiler starts."""
    return sum(os.times()[:4])


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    jax.config.update("jax_platforms", "cpu")  # the plugin is used for its compiler alone
    jax.config.update("jax_enable_compilation_cache", False)
    rows, lost = [], []
    for name in parser.parse_args(arguments).cases:
        case, began = CASES[name], cpu_seconds()
        hardware = Hardware.of(CARDS[case.card], case.devices)
        check = check_search if case.search else check_step
        devices = gpu_compiler.stand_in_devices(case.card, case.devices)
        row, properties = check(case, hardware, devices)
        rows.append({"case": name, **row, "CPU seconds": f"{cpu_seconds() - began:.0f}"})
        lost += [f"{name}: not true that {what}" for what, holds in properties.items() if not holds]
        note(" | ".join([*rows[-1].values(), "ok" if all(properties.values()) else "FAILED"]))
        jax.clear_caches()
    print(table_of(rows), *lost, sep="\n")
    return 1 if lost else 0


if __name__ == "__main__":
    sys.exit(main())

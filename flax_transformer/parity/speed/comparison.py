"""The work of `compare --speed`: start both sides, and let them train and then decode in turns."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from flax_transformer.data.tokenizing.tokenizer import written
from flax_transformer.devices.cuda import warn_of_unused_gpu
from flax_transformer.devices.hardware import Hardware, detect
from flax_transformer.errors import note
from flax_transformer.model.counts import count_parameters, training_flops
from flax_transformer.parity.speed.preparing import held_out_sentences, job_for, workload_of
from flax_transformer.parity.speed.process import Remote, started
from flax_transformer.parity.speed.results import Measured, SpeedComparison
from flax_transformer.parity.speed.turns import CpuTime, per_second, take_turns
from flax_transformer.parity.speed.workload import Ids, Workload

ROUNDS = 5
TRAINING_SECONDS, DECODING_SECONDS = 8, 1  # of a turn
AFFORDABLE_SECONDS = 3  # the translations hold at most the tokens that training takes in this time
FEWEST_SENTENCES, MOST_SENTENCES, SHOWN_SENTENCES = 16, 1000, 5

# Each side starts with no compiled programs, and leaves room on a GPU for the other.
FLAX_ENVIRONMENT = {"JAX_ENABLE_COMPILATION_CACHE": "0", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# glibc then keeps freed memory for PyTorch, as `tune_process` has it do for Flax.
TORCH_ENVIRONMENT = {"MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_MMAP_MAX_": "0"}


def compare_speed(
    run: Path | None, data: Sequence[Any], settings: Mapping[str, Any], steps: int | None = None
) -> SpeedComparison:
    """`settings` are those of `train`. Without `steps`, the whole takes about three minutes."""
    warn_of_unused_gpu()
    hardware, job = detect(), job_for(run, data, settings)
    work, tokenizer = workload_of(job, steps), job.corpus.tokenizer
    start_flax = partial(started, "Flax", f"{__package__}.flax_side:FlaxSide", FLAX_ENVIRONMENT)
    start_torch = partial(_start_torch, work, hardware)

    note("finding PyTorch's fastest settings")
    with start_torch() as trial:  # so that its trials count towards neither time nor memory
        tuning, step_seconds = trial.call("tune")
    steps_in_turn = math.ceil(TRAINING_SECONDS / step_seconds)
    turns = _split(max(steps or 1 + ROUNDS * steps_in_turn, 2))

    # A slow model gets few sentences, since a barely trained one writes each up to the limit.
    affordable = AFFORDABLE_SECONDS * work.batch(0).count_tokens() / step_seconds
    count = int(affordable / work.search.greedy_limit(work.model))
    texts = held_out_sentences(job)[: np.clip(count, FEWEST_SENTENCES, MOST_SENTENCES)]
    sources = tokenizer.encode(texts)

    with ExitStack() as stack:
        sides, measured = {}, {}
        starts = {"flax": partial(start_flax, work), "torch": partial(start_torch, tuning)}
        for name, start in starts.items():
            note(f"starting {name}")
            began = time.perf_counter()
            sides[name] = side = stack.enter_context(start())
            losses = side.call("train", range(1), turns[-1].stop)
            measured[name] = Measured(side.call("describe"), time.perf_counter() - began, losses)
            side.call("warm_up")
        cpu_before = CpuTime.now()
        _train(sides, measured, work, turns)
        # Both decode with the same weights, so that both write equally long translations.
        weights = work.weights if run else sides["flax"].call("weights")
        note(f"decoding {len(sources):,} sentences")
        for side in sides.values():
            side.call("prepare_decoding", weights, sources)
        ours, theirs = _decode(sides, measured, sources)
        others = CpuTime.now().share_of_others(cpu_before)

    shown = list(zip(texts, ours, theirs, strict=True))[:SHOWN_SENTENCES] if run else []
    lengths = job.pairs.lengths
    return SpeedComparison(
        flax=measured["flax"],
        torch=measured["torch"],
        device=hardware.name,
        model=_describe(work),
        flops_per_token=training_flops(work.model, lengths) / int(lengths.sum()),
        others_cpu_share=others,
        sentences=len(sources),
        same_translations=sum(a == b for a, b in zip(ours, theirs, strict=True)),
        translations=[(text, *(written(tokenizer, ids) for ids in both)) for text, *both in shown],
    )


def _start_torch(work: Workload, hardware: Hardware, tuning: Any = None) -> Any:
    device, factory = "cpu" if hardware.on_cpu else "cuda", f"{__package__}.torch_side:TorchSide"
    return started("PyTorch", factory, TORCH_ENVIRONMENT, work, device, hardware.cores, tuning)


def _split(steps: int) -> list[range]:
    """The steps of each round. Step 0 is in none, since it is timed by itself."""
    edges = np.linspace(1, steps, min(ROUNDS, steps - 1) + 1).round().astype(int)
    return [range(start, stop) for start, stop in pairwise(edges.tolist())]


def _train(
    sides: dict[str, Remote], measured: dict[str, Measured], work: Workload, turns: list[range]
) -> None:
    def turn(name: str, number: int) -> None:
        steps, own = turns[number], measured[name]
        tokens = sum(work.batch(step).count_tokens() for step in steps)
        began = time.perf_counter()
        own.losses += sides[name].call("train", steps, turns[-1].stop)
        own.training.append(tokens / (time.perf_counter() - began))

    note(f"training both for {turns[-1].stop:,} steps")
    take_turns({name: partial(turn, name) for name in sides}, len(turns))
    for name, side in sides.items():
        measured[name].peak_bytes = side.call("device_peak_bytes") or side.peak_bytes


def _decode(
    sides: dict[str, Remote], measured: dict[str, Measured], sources: list[Ids]
) -> list[list[Ids]]:
    """Each side's translations."""

    def turn(name: str, number: int) -> None:
        decode = partial(sides[name].call, "decode", sources)
        measured[name].decoding.append(per_second(decode, len(sources), DECODING_SECONDS))

    take_turns({name: partial(turn, name) for name in sides}, ROUNDS)
    return [side.call("decode", sources) for side in sides.values()]


def _describe(work: Workload) -> str:
    model, train = work.model, work.train
    return (
        f"{count_parameters(model):,} parameters, width {model.embed_dim}, "
        f"{model.num_layers}+{model.decoder_layers} layers, dropout {model.dropout:g}, "
        f"{'Muon' if train.optimizer == 'muon' else 'AdamW'}, "
        f"about {work.batch(0).count_tokens():,} tokens a step"
    )

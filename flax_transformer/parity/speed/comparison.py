"""The work of `compare --speed`: start both sides, and let them train and then decode in turns."""

import math
import random
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import numpy as np

from flax_transformer import runs
from flax_transformer.config import Request
from flax_transformer.data.batches import Position
from flax_transformer.data.tokenizing.tokenizer import written
from flax_transformer.devices.cuda import warn_of_unused_gpu
from flax_transformer.devices.hardware import detect
from flax_transformer.devices.mesh import Placement
from flax_transformer.errors import InputError, note
from flax_transformer.fast.training.feed import feed
from flax_transformer.interop.twin import to_torch
from flax_transformer.jobs.job import Job
from flax_transformer.jobs.resolve import Base, fine_tuning_job, new_job, recipe, resumed_job
from flax_transformer.jobs.start import DEFAULT_CORPUS
from flax_transformer.model.counts import training_flops
from flax_transformer.parity.speed.process import Remote
from flax_transformer.parity.speed.results import Measured, SpeedComparison
from flax_transformer.parity.speed.turns import cpu_seconds, per_second, take_turns
from flax_transformer.parity.speed.workload import Ids, Workload

ROUNDS = 5
TRAINING_SECONDS, DECODING_SECONDS = 8, 1  # of a turn
AFFORDABLE_SECONDS = 3  # the translations hold at most the tokens that training takes in this time
FEWEST_SENTENCES, MOST_SENTENCES, SHOWN_SENTENCES = 16, 1000, 5
MOST_TOKENS = 1_000_000  # in all batches together, which both processes hold in memory

# Each side starts with no compiled programs, and leaves room on a GPU for the other.
FLAX_ENVIRONMENT = {"JAX_ENABLE_COMPILATION_CACHE": "0", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# glibc then keeps freed memory for PyTorch, as `tune_process` has it do for Flax.
TORCH_ENVIRONMENT = {"MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_MMAP_MAX_": "0"}
_start_flax = partial(Remote, "Flax", f"{__package__}.flax_side:FlaxSide", FLAX_ENVIRONMENT)
_start_torch = partial(Remote, "PyTorch", f"{__package__}.torch_side:TorchSide", TORCH_ENVIRONMENT)


def compare_speed(
    run: Path | None, data: Sequence[Any], settings: Mapping[str, Any], steps: int | None = None
) -> SpeedComparison:
    """`settings` are those of `train`. Without `steps`, the whole takes about three minutes."""
    warn_of_unused_gpu()
    hardware, job = detect(), job_for(run, data, settings)
    work, tokenizer = workload_of(job, steps), job.corpus.tokenizer
    start_torch = partial(_start_torch, work, "cpu" if hardware.on_cpu else "cuda", hardware.cores)

    note("finding PyTorch's fastest settings")
    with closing(start_torch()) as trial:  # so that its trials count for neither time nor memory
        tuning, step_seconds = trial.call("tune")
    steps = max(steps or 1 + ROUNDS * math.ceil(TRAINING_SECONDS / step_seconds), 2)
    # A slow model gets few sentences, since a barely trained one writes each up to the limit.
    affordable = AFFORDABLE_SECONDS * work.batch(0).count_tokens() / step_seconds
    count = int(affordable / work.search.greedy_limit(work.model))
    texts = _held_out_sentences(job)[: np.clip(count, FEWEST_SENTENCES, MOST_SENTENCES)]

    with ExitStack() as stack:
        sides, measured = {}, {}
        starts = {"Flax": partial(_start_flax, work), "PyTorch": partial(start_torch, tuning)}
        for name, start in starts.items():
            note(f"starting {name}")
            began = time.perf_counter()
            sides[name] = side = stack.enter_context(closing(start()))
            losses = side.call("train", [0], steps)
            measured[name] = Measured(side.call("describe"), time.perf_counter() - began, losses)
            side.call("warm_up")
        before = cpu_seconds()
        _train(sides, measured, work, steps)
        # Both decode with the same weights, so that both write equally long translations.
        weights = work.weights if run else sides["Flax"].call("weights")
        ours, theirs = _decode(sides, measured, weights, tokenizer.encode(texts))
        others, total = np.subtract(cpu_seconds(), before).tolist()

    shown = list(zip(texts, ours, theirs, strict=True))[:SHOWN_SENTENCES] if run else []
    lengths = job.pairs.lengths
    return SpeedComparison(
        flax=measured["Flax"],
        torch=measured["PyTorch"],
        device=hardware.name,
        model=work.describe(),
        flops_per_token=training_flops(work.model, lengths) / int(lengths.sum()),
        others_cpu_share=max(others, 0) / total if total else 0.0,
        sentences=len(texts),
        same_translations=sum(a == b for a, b in zip(ours, theirs, strict=True)),
        translations=[(text, *(written(tokenizer, ids) for ids in both)) for text, *both in shown],
        dropout=max(work.model.dropout, work.model.inner_rate),
    )


def job_for(run: Path | None, data: Sequence[Any], settings: Mapping[str, Any]) -> Job:
    """A new model's job, or one that trains a run's model further, by default on its own pairs."""
    hardware = detect()
    if run is None:
        return new_job(Request.of(list(data) or DEFAULT_CORPUS, **settings), hardware)
    base = Base(runs.find_run(run))
    if data:
        return fine_tuning_job(Request.of(list(data), init_from=run, **settings), base, hardware)
    if not base.record.settings:
        raise InputError(f"{run} was not trained here, so it names no pairs; give --data")
    try:
        job = resumed_job(Path(base.name), base.record)
    except InputError as error:
        raise InputError(f"{error}; or name other pairs with --data") from error
    train = replace(job.settings.train, lora=None, precision="auto")
    request = Request.of(**settings)
    train = recipe(request, train, base)
    train = replace(train, precision=hardware.precision(train.precision))
    tuned = replace(job.settings, model=request.fill(job.model), train=train)
    return replace(job, settings=tuned, initial_weights=lambda: base.saved.params)


def workload_of(job: Job, steps: int | None) -> Workload:
    # The comparison has a length of its own, and each side takes a batch whole on one device.
    train = replace(job.train, steps=None, accumulate=1, remat=False, shard_weights=False)
    train = replace(train, new_tokens=0)  # only Flax would give those a rate of their own
    # Plain greedy search, which is the same in any library.
    search = replace(job.settings.search, beam=1, no_repeat_ngram=None)
    placement = Placement.on(jax.devices()[:1], False)
    source = feed(
        job.model, train, placement, job.pairs, job.batches, Position(), job.concatenation
    )
    batches, tokens = [], 0
    with closing(source):
        for ready in islice(source, steps):
            batches.append(jax.device_get(ready.batch))
            tokens += ready.tokens
            if tokens > MOST_TOKENS:
                break
    return Workload(job.model, train, search, to_torch(job.model, job.initial_weights()), batches)


def _held_out_sentences(job: Job) -> list[str]:
    """Validation sources that fit the model, shuffled so that the first few are typical."""
    corpus = job.corpus
    pairs = corpus.valid_sets[0].pairs if corpus.valid_sets else corpus.parts[0].sample(1000)
    texts = [source for source, _ in pairs]
    random.Random(job.train.seed).shuffle(texts)
    encoded = zip(texts, corpus.tokenizer.encode(texts), strict=True)
    return [text for text, ids in encoded if len(ids) <= job.model.max_length]


def _train(
    sides: dict[str, Remote], measured: dict[str, Measured], work: Workload, steps: int
) -> None:
    note(f"training both for {steps:,} steps")
    rounds = np.array_split(range(1, steps), min(ROUNDS, steps - 1))  # step 0 was timed by itself
    for number, name in take_turns(sides, len(rounds)):
        own, taken = measured[name], rounds[number].tolist()
        tokens = sum(work.batch(step).count_tokens() for step in taken)
        began = time.perf_counter()
        own.losses += sides[name].call("train", taken, steps)
        own.training.append(tokens / (time.perf_counter() - began))
        own.peak_bytes = sides[name].call("device_peak_bytes") or sides[name].peak_bytes


def _decode(
    sides: dict[str, Remote], measured: dict[str, Measured], weights: Any, sources: list[Ids]
) -> list[list[Ids]]:
    """Each side's translations."""
    note(f"decoding {len(sources):,} sentences")
    written = [side.call("prepare_decoding", weights, sources) for side in sides.values()]
    for _, name in take_turns(sides, ROUNDS):
        decode = partial(sides[name].call, "decode", sources)
        measured[name].decoding.append(per_second(decode, len(sources), DECODING_SECONDS))
    return written

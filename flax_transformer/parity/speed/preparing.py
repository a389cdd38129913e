"""The model, the batches and the sentences to compare on, chosen as `train` would choose them."""

import random
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import jax

from flax_transformer import runs
from flax_transformer.config import Request
from flax_transformer.data.batches import Position
from flax_transformer.devices.hardware import detect
from flax_transformer.devices.mesh import Placement
from flax_transformer.errors import InputError
from flax_transformer.fast.training.feed import feed
from flax_transformer.interop.twin import to_torch
from flax_transformer.jobs.job import Job
from flax_transformer.jobs.resolve import Base, fine_tuning_job, new_job, recipe, resumed_job
from flax_transformer.jobs.start import DEFAULT_CORPUS
from flax_transformer.parity.speed.workload import Workload

MOST_TOKENS = 1_000_000  # in all batches together, which both processes hold in memory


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
    request, weights = Request.of(**settings), base.saved.params
    train = replace(job.settings.train, lora=None, precision="auto")
    train = recipe(request, train, base)
    train = replace(train, precision=hardware.precision(train.precision))
    return replace(
        job, settings=replace(job.settings, train=train), initial_weights=lambda: weights
    )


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


def held_out_sentences(job: Job) -> list[str]:
    """Validation sources that fit the model, shuffled so that the first few are typical."""
    corpus = job.corpus
    pairs = corpus.valid_sets[0].pairs if corpus.valid_sets else corpus.parts[0].sample(1000)
    texts = [source for source, _ in pairs]
    random.Random(job.train.seed).shuffle(texts)
    encoded = corpus.tokenizer.encode(texts)
    fitting = zip(texts, encoded, strict=True)
    return [text for text, ids in fitting if len(ids) <= job.model.max_length]

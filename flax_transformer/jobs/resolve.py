"""A new run, a fine-tuning and a resume each become a `Job`. Nothing later asks which it was."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from flax.traverse_util import flatten_dict

from flax_transformer import runs
from flax_transformer.config import (
    ModelConfig,
    Request,
    SavedConfig,
    SearchConfig,
    Settings,
    TrainConfig,
    flag,
)
from flax_transformer.data.concatenation import is_plain
from flax_transformer.data.corpus import check_enough_left
from flax_transformer.data.tokenizing import extension, tasks
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.devices.hardware import Hardware, detect
from flax_transformer.devices.process import check_not_forked
from flax_transformer.errors import InputError
from flax_transformer.interop.convert import open_pretrained
from flax_transformer.jobs import text_settings
from flax_transformer.jobs.corpus import VARIATION, corpus_for_base, encode_corpus, new_corpus
from flax_transformer.jobs.job import Job
from flax_transformer.jobs.sizing import Sizing, budget_for, flops_within
from flax_transformer.model import Transformer, init_params
from flax_transformer.model.weights import Params
from flax_transformer.training import lora

RATES = {"adamw": 3e-3, "muon": 6.5e-3}  # for a new model of width 128
CONCATENATION = 0.5

TUNABLE = ("dropout", "inner_dropout")  # the model's settings that fine-tuning may change
OWN_MODEL_RATE = 0.3  # for a model made here, as a share of the rate that it had
PRETRAINED_RATE = 2e-3  # for any other, as a share of its kernels' typical value
LORA_RATE = 1.5e-3
MOST_DROPOUT = 0.1  # a model learns under its own dropout, and much more would undo that
LEAST_BATCH = 1024  # on fewer tokens, moving a large model's weights takes much of a step


def resolve(run: Path, record: runs.Record) -> Job:
    """The first time, this also fixes the run's architecture and tokenizer for good."""
    check_not_forked()
    if record.settings:
        job = resumed_job(run, record)
    else:
        if base := record.request.init_from:
            job = fine_tuning_job(record.request, Base(base), detect())
        else:
            job = new_job(record.request, detect())
        runs.write_architecture(run, job.settings.saved, job.corpus.tokenizer)
        runs.write_sentences(run, job.corpus.split.training, job.seen_before)
    if job.settings.train.lora:
        freeze = partial(lora.freeze, run, job.initial_weights)
        return replace(job, initial_weights=freeze, frozen=partial(lora.read_frozen, run))
    return job


def new_job(request: Request, hardware: Hardware, rate: float | None = None) -> Job:
    """`rate` is the hardware's speed in FLOPs a second, if it cannot be measured here."""
    asked = request.settings.train
    if asked.lora:
        raise InputError(
            "--lora trains updates to a model that exists; name that with `train --init-from`, "
            "or leave out --lora"
        )
    flops = flops_within(asked.minutes, hardware, rate)
    corpus = new_corpus(request, flops)
    check_enough_left(corpus.usable)
    tokenizer, text = corpus.tokenizer, text_settings.text_config(corpus)

    sizing = Sizing(request, budget_for(asked, corpus), corpus.pairs.lengths, flops)
    form = replace(
        request.settings.model,
        src_vocab_size=tokenizer.vocab_size,
        tgt_vocab_size=tokenizer.vocab_size,
        output_vocab_size=tokenizer.output_vocab_size,
        pad_id=tokenizer.pad_id,
        start_id=tokenizer.start_id,
        eos_id=tokenizer.eos_id,
    )
    model = sizing.largest_model(form)
    model = request.fill(model, dropout=sizing.dropout(model), inner_dropout=0.0)
    search = SearchConfig(
        output_ratio=max(SearchConfig.output_ratio, round(1.5 * sizing.length_ratio, 1)),
        longest_output=8 * math.ceil(sizing.lengths[:, 1].max() / 8 + 1),
        no_repeat_ngram=text_settings.ban_on_repeats(corpus),
    )

    # Two sources in a row must give their two targets in a row, unlike labels or summaries.
    is_parallel = text.translates and 0.5 < sizing.length_ratio < 2
    can_concatenate = is_parallel and is_plain(tokenizer) and not asked.batch_pairs
    train = request.fill(sizing.budget, optimizer="muon")
    train = request.fill(
        train,
        batch_tokens=sizing.batch_tokens(model),
        lr=_rounded(RATES[train.optimizer] * (128 / model.embed_dim) ** 0.75),
        weight_decay=0.2 if sizing.dropout(model) else 0.05,
        variation=VARIATION if text.translates else 0.0,
        concatenation=CONCATENATION if can_concatenate and sizing.epochs(model) >= 10 else 0.0,
    )
    scored = sizing.valid_pairs(model, one_in=300, least=64) if train.minutes else None
    train = sizing.with_validation(train, corpus, model, scored)
    train = replace(train, precision=hardware.precision(train.precision))
    saved = tasks.steered(SavedConfig(model, search, text), tokenizer)
    settings = Settings(corpus.config, *saved, train)
    return Job(request, settings, corpus, partial(_random_weights, settings))


def _random_weights(settings: Settings) -> Params:
    return init_params(Transformer(settings.model), settings.train.seed, settings.train.branch_init)


@dataclass
class Base:
    """The model that --init-from names. It is large, so it is opened late and let go of early."""

    name: str | Path

    @cached_property
    def saved(self) -> runs.SavedModel:
        return open_pretrained(self.name)

    @cached_property
    def record(self) -> runs.Record:
        """That of the run which made it. It is empty if the model was not trained here."""
        try:
            run = runs.find_run(self.name)
        except InputError:
            return runs.Record(Request())
        return runs.read_record(run) if (run / runs.RECORD).is_file() else runs.Record(Request())

    def take_weights(self, tokenizer: Tokenizer, model: ModelConfig) -> Params:
        """Its weights, with a row for each token that `tokenizer` adds."""
        saved = self.saved
        del self.saved
        return extension.grown(saved.params, saved.tokenizer, tokenizer, model)


def fine_tuning_job(request: Request, base: Base, hardware: Hardware) -> Job:
    asked, saved, before = request.settings.train, base.saved, base.record.settings
    _check_same_architecture(request, saved.settings)
    seen = runs.sentences_seen(base.name)
    corpus = corpus_for_base(request, saved, seen)
    check_enough_left(corpus.usable)
    tokenizer, text = corpus.tokenizer, text_settings.text_config(corpus, saved.text)

    flops = flops_within(asked.minutes, hardware)
    sizing = Sizing(request, budget_for(asked, corpus), corpus.pairs.lengths, flops)
    model, new_tokens = extension.resized(saved.config, saved.tokenizer, tokenizer)
    model = replace(model, output_vocab_size=tokenizer.output_vocab_size)
    dropout = min(sizing.dropout(model), MOST_DROPOUT)
    model = request.fill(
        model,
        dropout=max(dropout, before.model.dropout) if before else dropout,
        inner_dropout=before.model.inner_dropout if before else 0.0,
    )
    search = replace(
        saved.search,
        longest_output=None,  # the new pairs may be longer
        no_repeat_ngram=text_settings.ban_on_repeats(corpus, saved.search.no_repeat_ngram),
    )

    train = request.fill(
        recipe(request, sizing.budget, base),
        batch_tokens=sizing.batch_tokens(model, least=LEAST_BATCH),
        new_tokens=new_tokens,
        validate_start=True,
        fit_length_penalty=False,  # its beam searches would take much of a short run
    )
    # A fine-tuning sees few pairs, so it must score a larger share to tell a gain from noise.
    scored = sizing.valid_pairs(model, one_in=60 if train.minutes else 20, least=32)
    train = sizing.with_validation(train, corpus, model, scored)
    train = replace(train, precision=hardware.precision(train.precision))
    steered = tasks.steered(SavedConfig(model, search, text), tokenizer)
    settings = Settings(corpus.config, *steered, train)
    return Job(request, settings, corpus, partial(base.take_weights, tokenizer, model), seen)


def recipe(request: Request, config: TrainConfig, base: Base) -> TrainConfig:
    """`config` with the optimizer and the loss that suit the base's weights."""
    before = base.record.settings.train if base.record.settings else None
    if before:
        kept = "optimizer", "weight_decay", "variation", "label_smoothing"
        config = request.fill(config, **{name: getattr(before, name) for name in kept})
    else:  # T5 had no smoothing, and would spend a short run on flattening its logits
        config = request.fill(config, label_smoothing=0.0)

    if config.lora:
        decay = TrainConfig.weight_decay
        return request.fill(config, optimizer="adamw", lr=LORA_RATE, weight_decay=decay)
    if before and not before.lora:
        share = 1 if base.record.request.init_from else OWN_MODEL_RATE
        rate = before.lr * share * (RATES[config.optimizer] / RATES[before.optimizer])
    else:
        weights = flatten_dict(base.saved.params)
        deviations = [each.std() for path, each in weights.items() if path[-1] == "kernel"]
        rate = PRETRAINED_RATE * float(np.median(deviations))
    return request.fill(config, lr=_rounded(rate))


def _check_same_architecture(request: Request, base: SavedConfig) -> None:
    choices, fixed = request.choices(), base.table()
    clashes = [it for it in fixed if it not in TUNABLE and choices.get(it, fixed[it]) != fixed[it]]
    clashes += [it for it in ("vocab_size", "tokenizer", "retrain_tokenizer") if it in choices]
    if clashes:
        raise InputError(
            "--init-from keeps that model's architecture and tokenizer; leave out "
            + ", ".join(map(flag, clashes))
        )


def resumed_job(run: Path, record: runs.Record) -> Job:
    assert record.settings
    if (run / runs.CONFIG).is_file():
        runs.read_config(run)  # which names the fault in a damaged one
    runs.verify_architecture(run, record.checksums)
    if runs.has_weights(run):
        runs.load_model(run)  # training writes over it, so any damage must be named first

    tokenizer, model = runs.read_tokenizer(run), record.settings.model
    corpus = encode_corpus(runs.read_split(run, record), tokenizer, model.max_length)
    settings = replace(record.settings, data=corpus.config)
    if base := record.request.init_from:
        weights = partial(Base(base).take_weights, tokenizer, model)
    else:
        weights = partial(_random_weights, settings)
    return Job(record.request, settings, corpus, weights)


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")

"""The job of training on from a model that exists: `--init-from`."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from flax.traverse_util import flatten_dict

from flax_transformer import runs
from flax_transformer.config import (
    Choices,
    DataConfig,
    ModelConfig,
    Request,
    SavedConfig,
    Settings,
    TrainConfig,
    flag,
)
from flax_transformer.data.checks import check_enough_left
from flax_transformer.data.splitting import split_validation
from flax_transformer.data.tokenizing import extension, tasks
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.devices.hardware import Hardware
from flax_transformer.errors import InputError
from flax_transformer.interop.convert import open_pretrained
from flax_transformer.jobs import defaults, text_settings
from flax_transformer.jobs.job import Job
from flax_transformer.jobs.new import RATES
from flax_transformer.jobs.pairs import encode_corpus
from flax_transformer.jobs.seen import sentences_seen
from flax_transformer.jobs.vocabulary import adapt_tokenizer
from flax_transformer.model.weights import Params

TUNABLE = ("dropout", "inner_dropout")  # the model's settings that fine-tuning may change
OWN_MODEL_RATE = 0.3  # for a model made here, as a share of the rate that it had
PRETRAINED_RATE = 2e-3  # for any other, as a share of its kernels' typical value
LORA_RATE = 1.5e-3
MOST_DROPOUT = 0.1  # a model learns under its own dropout, and much more would undo that
LEAST_BATCH = 1024  # on fewer tokens, moving the weights takes much of a step


@dataclass
class Base:
    """The model to start from. It is large, so it is opened late and let go of early."""

    name: str | Path

    @cached_property
    def saved(self) -> runs.SavedModel:
        return open_pretrained(self.name)

    @cached_property
    def record(self) -> runs.Record | None:
        """That of the run which made it; None if it was not trained here."""
        try:
            return runs.read_record(runs.find_run(self.name))
        except InputError:
            return None

    def take_weights(self, tokenizer: Tokenizer, model: ModelConfig) -> Params:
        """Its weights, with a row for each token that `tokenizer` adds."""
        saved = self.saved
        del self.saved
        return extension.grown(saved.params, saved.tokenizer, tokenizer, model)


def fine_tuning_job(request: Request, base: Base, hardware: Hardware) -> Job:
    chosen, saved = request.chosen, base.saved
    _check_choices(chosen, saved.settings)
    seen = sentences_seen(base.name)
    split = split_validation(*runs.open_corpora(request, chosen.over(DataConfig())), seen)
    tokenizer = adapt_tokenizer(saved.tokenizer, split.training)
    corpus = encode_corpus(split, tokenizer, saved.config.max_length)
    check_enough_left(corpus.usable)

    budget = defaults.budget_for(chosen, split.whole, hardware)
    flops = defaults.flops_within(budget.minutes, hardware)
    sizing = defaults.Sizing(chosen, budget, corpus.pairs.lengths, flops)
    before = base.record.resolved.settings if base.record and base.record.resolved else None

    model, new_tokens = extension.resized(saved.config, saved.tokenizer, tokenizer)
    model = replace(model, output_vocab_size=tokenizer.output_vocab_size)
    dropout = max(min(sizing.dropout(model), MOST_DROPOUT), before.model.dropout if before else 0.0)
    inner_dropout = before.model.inner_dropout if before else 0.0
    model = replace(
        model,
        dropout=chosen.get("dropout", dropout),
        inner_dropout=chosen.get("inner_dropout", inner_dropout),
    )

    train = replace(
        recipe(budget, chosen, saved.params, base.record),
        batch_tokens=sizing.batch_tokens(model, least=LEAST_BATCH),
        new_tokens=new_tokens,
        validate_start=True,
        fit_length_penalty=False,  # its search is slow for its budget
    )
    # A fine-tuning sees few pairs, so it must score a larger share to tell a gain from noise.
    valid_pairs = sizing.valid_pairs(model, one_in=60 if train.minutes else 20, least=32)
    train = defaults.with_choices(train, chosen, corpus, model, valid_pairs)

    search = replace(saved.search, longest_output=None)  # the new pairs may be longer
    search = text_settings.with_ban_on_repeats(search, corpus)
    text = text_settings.text_config(corpus, saved.text)
    steered = tasks.steered(SavedConfig(model, search, text), tokenizer)
    settings = Settings(corpus.config, *steered, train)
    return Job(request, settings, corpus, partial(base.take_weights, tokenizer, model), seen)


def recipe(
    config: TrainConfig, chosen: Choices, weights: Params, made_by: runs.Record | None
) -> TrainConfig:
    """`config` with the optimizer and the loss that suit these weights."""
    before = made_by.resolved.settings.train if made_by and made_by.resolved else None
    if before:
        config = replace(
            config,
            optimizer=before.optimizer,
            weight_decay=before.weight_decay,
            variation=before.variation,
            label_smoothing=before.label_smoothing,
        )
    else:  # T5 had no smoothing, and would spend a short run on flattening its logits
        config = replace(config, label_smoothing=0.0)

    if config.lora:
        return replace(
            config, optimizer="adamw", lr=LORA_RATE, weight_decay=TrainConfig.weight_decay
        )
    if made_by and before and not before.lora:
        by_optimizer = RATES[chosen.get("optimizer", before.optimizer)] / RATES[before.optimizer]
        share = 1 if made_by.request.init_from else OWN_MODEL_RATE
        rate = before.lr * share * by_optimizer
    else:
        kernels = [each for path, each in flatten_dict(weights).items() if path[-1] == "kernel"]
        rate = PRETRAINED_RATE * float(np.median([each.std() for each in kernels]))
    return replace(config, lr=defaults.rounded_rate(rate))


def _check_choices(chosen: Choices, base: SavedConfig) -> None:
    fixed = {name: value for name, value in base.table().items() if name not in TUNABLE}
    clashes = [name for name, value in fixed.items() if chosen.get(name, value) != value]
    clashes += [name for name in ("vocab_size", "tokenizer", "retrain_tokenizer") if name in chosen]
    if clashes:
        raise InputError(
            "--init-from keeps that model's architecture and tokenizer; leave out "
            + ", ".join(map(flag, clashes))
        )

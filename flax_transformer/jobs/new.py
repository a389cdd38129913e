"""The job of training a model from random weights."""

import math
from dataclasses import replace
from functools import partial

from flax_transformer import runs
from flax_transformer.config import (
    T5_FORM,
    DataConfig,
    ModelConfig,
    Request,
    SavedConfig,
    SearchConfig,
    Settings,
)
from flax_transformer.data.checks import check_enough_left
from flax_transformer.data.concatenation import is_plain
from flax_transformer.data.splitting import split_validation
from flax_transformer.data.tokenizing import tasks
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.devices.hardware import Hardware
from flax_transformer.errors import InputError
from flax_transformer.jobs import defaults, text_settings
from flax_transformer.jobs.job import Job
from flax_transformer.jobs.pairs import EncodedCorpus, encode_corpus
from flax_transformer.jobs.vocabulary import learn_tokenizer
from flax_transformer.model import Transformer, init_params
from flax_transformer.model.weights import Params

RATES = {"adamw": 3e-3, "muon": 6.5e-3}  # at width 128
VARIATION = 0.15
CONCATENATION = 0.5


def new_job(request: Request, hardware: Hardware, rate: float | None = None) -> Job:
    """`rate` is the hardware's speed in FLOPs a second, if it cannot be measured here."""
    chosen = request.chosen
    if "lora" in chosen:
        raise InputError(
            "--lora trains updates to a model that exists; name that with `train --init-from`, "
            "or leave out --lora"
        )
    split = split_validation(*runs.open_corpora(request, chosen.over(DataConfig())))
    budget = defaults.budget_for(chosen, split.whole, hardware)
    flops = defaults.flops_within(budget.minutes, hardware, rate)
    tokenizer, vocab_size = learn_tokenizer(split.training, request, flops)
    corpus = encode_corpus(split, tokenizer, chosen.get("max_length", ModelConfig.max_length))
    check_enough_left(corpus.usable)

    sizing = defaults.Sizing(chosen, budget, corpus.pairs.lengths, flops)
    settings = _settings(corpus, sizing)
    settings = replace(settings, data=replace(settings.data, vocab_size=vocab_size))
    return Job(request, settings, corpus, partial(random_weights, settings))


def random_weights(settings: Settings) -> Params:
    return init_params(Transformer(settings.model), settings.train.seed, settings.train.branch_init)


def _settings(corpus: EncodedCorpus, sizing: defaults.Sizing) -> Settings:
    chosen, text = sizing.chosen, text_settings.text_config(corpus)
    model = sizing.largest_model(_form(corpus.tokenizer))
    dropout = sizing.dropout(model)
    model = chosen.over(replace(model, dropout=dropout, inner_dropout=0.0))

    search = SearchConfig(
        output_ratio=max(SearchConfig.output_ratio, round(1.5 * sizing.length_ratio, 1)),
        longest_output=8 * math.ceil(sizing.lengths[:, 1].max() / 8 + 1),
    )
    search = text_settings.with_ban_on_repeats(search, corpus)

    # Two sources in a row must give their two targets in a row, unlike labels or summaries.
    is_parallel = text.translates and 0.5 < sizing.length_ratio < 2
    can_concatenate = is_parallel and is_plain(corpus.tokenizer) and "batch_pairs" not in chosen
    optimizer = chosen.get("optimizer", "muon")
    train = replace(
        sizing.budget,
        batch_tokens=sizing.batch_tokens(model),
        optimizer=optimizer,
        lr=defaults.rounded_rate(RATES[optimizer] * (128 / model.embed_dim) ** 0.75),
        weight_decay=0.2 if dropout else 0.05,
        variation=VARIATION if text.translates else 0.0,
        concatenation=CONCATENATION if can_concatenate and sizing.epochs(model) >= 10 else 0.0,
    )
    valid_pairs = sizing.valid_pairs(model, one_in=300, least=64) if train.minutes else None
    train = defaults.with_choices(train, chosen, corpus, model, valid_pairs)
    return Settings(
        corpus.config, *tasks.steered(SavedConfig(model, search, text), corpus.tokenizer), train
    )


def _form(tokenizer: Tokenizer) -> ModelConfig:
    """The architecture apart from its sizes."""
    return ModelConfig(
        src_vocab_size=tokenizer.vocab_size,
        tgt_vocab_size=tokenizer.vocab_size,
        output_vocab_size=tokenizer.output_vocab_size,
        pad_id=tokenizer.pad_id,
        start_id=tokenizer.start_id,
        eos_id=tokenizer.eos_id,
        **T5_FORM,
    )

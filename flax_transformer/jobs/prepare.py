"""From corpora and the user's choices to everything that training needs, without touching a run."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from flax_transformer.config import DataConfig, ModelConfig, TrainConfig, flag, settings_of
from flax_transformer.data.batches import Batches, PaddedBatches, make_batches
from flax_transformer.data.corpus import Corpus, open_corpus, spread
from flax_transformer.data.splitting import Sentences, Split, restore_split, split_validation
from flax_transformer.data.tokenizing.tokenizer import (
    SAMPLE_PAIRS,
    FastTokenizer,
    Tokenizer,
    build_tokenizer,
)
from flax_transformer.data.tokenizing.tokens import TokenizedPairs, tokenize, usable_pairs
from flax_transformer.data.variation import vary
from flax_transformer.errors import InputError
from flax_transformer.jobs import defaults
from flax_transformer.jobs.request import Request

if TYPE_CHECKING:
    from flax_transformer.model import Transformer
    from flax_transformer.training.validation import Validator

TUNABLE = ("dropout", "inner_dropout")  # the model's settings that fine-tuning may change
NARROW_FROM = 192  # the width from which narrower rows repay a second compile


@dataclass(frozen=True)
class PreparedText:
    """A corpus as token ids, with its validation pairs held out."""

    data: DataConfig
    tokenizer: Tokenizer
    pairs: TokenizedPairs
    split: Split
    kept: Corpus  # the usable pairs, also those that were held out
    request: Request  # with the marks of its split


@dataclass(frozen=True)
class Prepared(PreparedText):
    model: ModelConfig
    train: TrainConfig
    batches: Batches

    @property
    def settings(self) -> dict[str, Any]:
        return asdict(self.data) | asdict(self.model) | asdict(self.train)

    @property
    def schedule(self) -> TrainConfig:
        """The config for the step. Padded batches make epochs a known number of steps."""
        if self.train.epochs and isinstance(self.batches, PaddedBatches):
            steps = self.train.epochs * self.batches.steps_per_epoch
            return replace(self.train, epochs=None, steps=steps)
        return self.train

    def validator(self, model: "Transformer") -> "Validator":
        from flax_transformer.training.validation import Validator  # `data` does without JAX

        return Validator(model, self.tokenizer, self.split.valid, self.train)


def prepare(
    request: Request, rate: float, tokenizer: Tokenizer | None = None, seen: Sentences | None = None
) -> Prepared:
    """Read, split, tokenize, and size for a device of `rate` FLOPs a second.

    A model that exists already gives its `tokenizer`, and to a fine-tuning what it has `seen`.
    """
    text = prepare_text(request, rate, tokenizer, seen)
    settings, lengths = request.settings or request.chosen, text.pairs.lengths
    if not len(lengths):
        limit = settings.get("max_length", ModelConfig.max_length)
        raise InputError(f"every pair is longer than {limit} tokens; raise --max-length")
    if not request.settings:
        settings = defaults.with_budget(settings, bool(text.kept.builtins))
        settings |= {} if tokenizer else vocabulary_settings(text.tokenizer)
        settings |= {"output_vocab_size": text.tokenizer.output_vocab_size}
        settings |= _text_settings(text, request.chosen)
        settings = defaults.default_settings(settings, lengths, rate, fine_tuning=bool(tokenizer))

    train = TrainConfig(**settings_of(TrainConfig, settings))
    model = ModelConfig(**settings_of(ModelConfig, settings))
    text = replace(text, pairs=vary(text.pairs, text.tokenizer, train.variation, train.seed))
    batches = make_batches(text.pairs.lengths, train, narrow=model.embed_dim >= NARROW_FROM)
    return Prepared(**vars(text), model=model, train=train, batches=batches)


def prepare_text(
    request: Request, rate: float, tokenizer: Tokenizer | None = None, seen: Sentences | None = None
) -> PreparedText:
    """The part of `prepare` that needs no JAX."""
    chosen = request.settings or request.chosen
    split, request = read_split(request, seen)
    corpus, reading = split.training, split.training.config
    if tokenizer is None:
        texts = [text for pair in corpus.sample(SAMPLE_PAIRS) for text in pair]
        budget = defaults.with_budget(chosen, bool(corpus.builtins))
        size = defaults.default_vocab_size(corpus.text_bytes, texts, budget, rate)
        reading = replace(reading, vocab_size=chosen.get("vocab_size", size))
        tokenizer = build_tokenizer(texts, reading, targets=texts[1::2])
    elif isinstance(tokenizer, FastTokenizer) and not request.settings:
        tokenizer = tokenizer.suited_to([target for _, target in corpus.sample(5000)])

    max_length = chosen.get("max_length", ModelConfig.max_length)
    pairs = tokenize(corpus, tokenizer, max_length)
    kept = usable_pairs(split, pairs, tokenizer, max_length)
    return PreparedText(reading, tokenizer, pairs, split, kept, request)


def read_split(request: Request, seen: Sentences | None = None) -> tuple[Split, Request]:
    """The split that a resumed run recorded; or a new one, and the request that records it."""
    reading = DataConfig(**settings_of(DataConfig, request.settings or request.chosen))
    whole = open_corpus(request.data, reading)
    given = open_corpus(request.valid, reading, held_out=True) if request.valid else None
    if not request.settings:
        split = split_validation(whole, given, seen)
        held_out = " ".join(map(str, split.held.tolist()))
        return split, replace(request, fingerprint=_fingerprint(split), held_out=held_out)

    held = np.unique(np.array(re.findall("[0-9]{1,18}", request.held_out or ""), int))
    split = restore_split(whole, given, None if request.held_out is None else held)
    if request.fingerprint not in (None, fingerprint := _fingerprint(split)):
        raise InputError(
            "the training or validation data has changed since this run began; restore what "
            "changed, or start a new run from this one with --init-from"
        )
    return split, replace(request, fingerprint=fingerprint)


def _fingerprint(split: Split) -> str:
    pairs = json.dumps([split.training.fingerprint, split.valid])
    return hashlib.sha256(pairs.encode()).hexdigest()


def _text_settings(text: PreparedText, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """What the corpus tells `translate`. Fine-tuning never bans more than its base did."""
    targets = [text.pairs[i][1].tolist() for i in spread(len(text.pairs), 5000)]
    sides = zip(*text.split.training.sample(100), strict=True)
    is_language = all(any(map(str.isalpha, "".join(side))) for side in sides)
    ngram = defaults.default_no_repeat_ngram(targets, len(text.pairs))
    before = chosen.get("no_repeat_ngram", ngram)
    named = {tuple(layout.languages) for layout in text.kept.summary.layouts}
    codes = [code for languages in named for code in languages if code]
    return {
        "translates": is_language and chosen.get("translates", True),
        "no_repeat_ngram": max(ngram, before) if is_language and ngram and before else None,
        "language_pair": ":".join(codes) if (len(named), len(codes)) == (1, 2) else None,
    }


def vocabulary_settings(tokenizer: Tokenizer) -> dict[str, int]:
    sizes = dict.fromkeys(("src_vocab_size", "tgt_vocab_size"), tokenizer.vocab_size)
    return sizes | {name: getattr(tokenizer, name) for name in ("pad_id", "start_id", "eos_id")}


def on_top_of(base: ModelConfig, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """The settings for fine-tuning `base`, whose architecture and tokenizer are fixed."""
    fixed = {name: value for name, value in asdict(base).items() if name not in TUNABLE}
    if base.longest_output:  # the new pairs may be longer
        fixed["longest_output"] = None
    clashes = [name for name in chosen if name in fixed and chosen[name] != fixed[name]]
    clashes += chosen.keys() & {"vocab_size", "tokenizer", "retrain_tokenizer"}
    if clashes:
        raise InputError(
            "--init-from keeps that model's architecture and tokenizer; leave out "
            + ", ".join(map(flag, clashes))
        )
    return fixed | dict(chosen)

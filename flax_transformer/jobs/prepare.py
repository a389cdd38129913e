"""From corpora and the user's choices to everything that training needs, without touching a run."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from flax_transformer.config import (
    DataConfig,
    ModelConfig,
    SavedConfig,
    SearchConfig,
    TextConfig,
    TrainConfig,
    flag,
    settings_of,
)
from flax_transformer.data.batches import Batches, PaddedBatches, make_batches
from flax_transformer.data.concatenation import Concatenation, concatenation_for, is_plain
from flax_transformer.data.corpus import Corpus, Positions, open_corpus, spread
from flax_transformer.data.directions import (
    Direction,
    ValidationSet,
    validation_sets,
    warn_of_joined_targets,
)
from flax_transformer.data.mixture import Part, Sampler, draws_of, parts_of
from flax_transformer.data.packing import Lengths
from flax_transformer.data.splitting import Sentences, Split, restore_split, split_validation
from flax_transformer.data.summary import printable
from flax_transformer.data.tokenizing import extension, tasks
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.data.tokenizing.tokens import TokenizedPairs, joined, tokenize, usable_pairs
from flax_transformer.data.variation import vary
from flax_transformer.errors import InputError
from flax_transformer.jobs import defaults, vocabulary
from flax_transformer.jobs.request import Request

if TYPE_CHECKING:
    from flax_transformer.model import Transformer
    from flax_transformer.training.validation import Validator

TUNABLE = ("dropout", "inner_dropout")  # the model's settings that fine-tuning may change
NARROW_FROM = 192  # the width from which narrower rows repay a second compile
COUNTED_BATCHES = 50
FEWEST_SCORED = 64  # sharing the time for validation leaves each set this many pairs


@dataclass(frozen=True)
class PreparedText:
    """Corpora as token ids, with their validation pairs held out."""

    data: DataConfig
    tokenizers: dict[Direction, Tokenizer]  # one vocabulary, with the tags of each direction
    parts: list[Part]
    encoded: list[TokenizedPairs]  # each part's
    pairs: TokenizedPairs  # those of all parts, and as many as an epoch has
    split: Split
    valid_sets: list[ValidationSet]
    too_long: Positions  # among the training pairs, in any direction
    kept: Corpus  # the usable pairs, also those that were held out
    request: Request  # with the marks of its split

    @property
    def tokenizer(self) -> Tokenizer:
        """That of the first direction, which the run saves."""
        return self.tokenizers[self.parts[0].direction]

    @property
    def draws(self) -> list[int]:
        return draws_of(self.parts, list(map(len, self.encoded)))

    def mixture_lines(self) -> list[str]:
        """The parts and the validation sets, if there are several."""
        lines = []
        for part, pairs, draws in zip(self.parts, self.encoded, self.draws, strict=True):
            name = " from ".join(filter(None, [part.direction.name, part.name]))
            drawn = f", drawn {draws:,} times an epoch" * (draws != len(pairs))
            lines += [f"  {name}: {len(pairs):,} pairs{drawn}"] * (len(self.parts) > 1)
        for name, _, valid in self.valid_sets if len(self.valid_sets) > 1 else ():
            lines.append(f"  validation set {name}: {len(valid):,} pairs")
        return list(map(printable, lines))


@dataclass(frozen=True)
class Prepared(PreparedText):
    saved: SavedConfig
    train: TrainConfig
    batches: Batches
    concatenation: Concatenation | None

    @property
    def model(self) -> ModelConfig:
        return self.saved.model

    @property
    def settings(self) -> dict[str, Any]:
        return asdict(self.data) | self.saved.table() | asdict(self.train)

    @property
    def schedule(self) -> TrainConfig:
        """The config for the step. Padded batches make epochs a known number of steps."""
        if self.train.epochs and isinstance(self.batches, PaddedBatches):
            steps = self.train.epochs * self.batches.steps_per_epoch
            return replace(self.train, epochs=None, steps=steps)
        return self.train

    @property
    def epoch_lengths(self) -> Lengths:
        """Those of the pairs of one epoch, as the weights draw them."""
        draw, lengths = self.batches.draw, self.pairs.lengths
        return lengths if draw is None else lengths[draw(0)]

    def epoch_flops(self) -> float:
        """Concatenated pairs attend further. The first batches show by how much."""
        from flax_transformer.model.counts import training_flops  # `data` does without JAX

        flops = partial(training_flops, self.model)
        if not self.concatenation:
            return flops(self.epoch_lengths)
        plain, longer = 0.0, 0.0
        for number, layout in enumerate(islice(self.batches.epoch(0), COUNTED_BATCHES), 1):
            pairs, _ = self.concatenation(self.pairs, layout, [self.train.seed, 0, number])
            plain += flops(self.pairs.lengths[list(chain(*layout.rows))])
            longer += flops(pairs.lengths)
        return flops(self.epoch_lengths) * longer / plain

    def validator(self, model: "Transformer") -> "Validator":
        from flax_transformer.training.validation import Validator  # `data` does without JAX

        return Validator(model, self.tokenizers, self.valid_sets, self.train, self.saved.search)


def prepare(
    request: Request, rate: float, tokenizer: Tokenizer | None = None, seen: Sentences | None = None
) -> Prepared:
    """Read, split, tokenize, and size for a device of `rate` FLOPs a second.

    A model that exists already gives its `tokenizer`, and to a fine-tuning what it has `seen`.
    """
    text = prepare_text(request, rate, tokenizer, seen)
    settings = request.settings or request.chosen
    for part, pairs in zip(text.parts, text.encoded, strict=True):
        if not len(pairs):
            limit = settings.get("max_length", ModelConfig.max_length)
            which = f" of {part.name}" * (len(text.parts) > 1)
            raise InputError(f"every pair{which} is longer than {limit} tokens; raise --max-length")
    settings = request.settings or _new_settings(text, rate, tokenizer)

    train = TrainConfig(**settings_of(TrainConfig, settings))
    model = ModelConfig(**settings_of(ModelConfig, settings))
    saved = SavedConfig(
        model,
        SearchConfig(
            **{k: v for k, v in settings_of(SearchConfig, settings).items() if k != "precision"}
        ),
        TextConfig(**settings_of(TextConfig, settings)),
    )
    saved = saved if request.settings else tasks.steered(saved, text.tokenizer)
    varied = [
        vary(text.encoded[at], text.tokenizers[part.direction], train.variation, train.seed + at)
        for at, part in enumerate(text.parts)
    ]
    text = replace(text, pairs=joined(varied))
    draw = Sampler(list(map(len, varied)), text.draws, train.seed) if text.data.weight else None
    batches = make_batches(text.pairs.lengths, train, model.embed_dim >= NARROW_FROM, draw)
    longer = concatenation_for(text.tokenizer, model, train)
    return Prepared(**vars(text), saved=saved, train=train, batches=batches, concatenation=longer)


def prepare_text(
    request: Request, rate: float, tokenizer: Tokenizer | None = None, seen: Sentences | None = None
) -> PreparedText:
    """The part of `prepare` that needs no JAX."""
    chosen = request.settings or request.chosen
    split, request = read_split(request, seen)
    data, parts, valid_sets = (
        split.training.config,
        parts_of(split.training),
        validation_sets(split),
    )
    directions = list(dict.fromkeys(part.direction for part in parts))
    if tokenizer is None or not request.settings:
        warn_of_joined_targets(split.whole)
        if tokenizer is None:
            tokenizer, data = vocabulary.learnt(split.training, parts, chosen, rate)
        else:
            tokenizer = vocabulary.adapted(tokenizer, parts, data.extend_vocab)
        tokenizer = tasks.for_directions(tokenizer, directions, data.prefix)
    tokenizers = {directions[0]: tokenizer}
    tokenizers |= {each: tasks.directed(tokenizer, *each) for each in directions[1:]}
    names = [part.direction.name for part in parts if not part.backwards]
    if data.is_mixture and all(names):  # so that the run resumes even if its files are renamed
        data = replace(data, languages=list(map(str, names)))

    limit = chosen.get("max_length", ModelConfig.max_length)
    encoded = [tokenize(it.corpus, tokenizers[it.direction], limit, it.backwards) for it in parts]
    skipped = [part.start + pairs.skipped for part, pairs in zip(parts, encoded, strict=True)]
    too_long = np.unique(np.concatenate(skipped))
    return PreparedText(
        data=data,
        tokenizers=tokenizers,
        parts=parts,
        encoded=encoded,
        pairs=joined(encoded),
        split=split,
        valid_sets=valid_sets,
        too_long=too_long,
        kept=usable_pairs(split, too_long, tokenizer, limit),
        request=request,
    )


def read_split(request: Request, seen: Sentences | None = None) -> tuple[Split, Request]:
    """The split that a resumed run recorded; or a new one, and the request that records it."""
    reading = DataConfig(**settings_of(DataConfig, request.settings or request.chosen))
    reading.check_corpora(len(request.data))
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
    pairs = json.dumps([*(part.fingerprint for part in split.training.parts), split.valid])
    return hashlib.sha256(pairs.encode()).hexdigest()


def _new_settings(text: PreparedText, rate: float, base: Tokenizer | None) -> dict[str, Any]:
    """What was chosen, and all that follows from the text, the budget and a base's tokenizer."""
    chosen = text.request.chosen
    settings = defaults.with_budget(chosen, bool(text.kept.builtins))
    if base is None:
        settings |= vocabulary_settings(text.tokenizer)
    else:
        before = ModelConfig(**settings_of(ModelConfig, chosen))
        after, new_tokens = extension.resized(before, base, text.tokenizer)
        settings |= {name: it for name, it in asdict(after).items() if it != getattr(before, name)}
        settings |= {"new_tokens": new_tokens}
    settings |= {"output_vocab_size": text.tokenizer.output_vocab_size}
    settings |= _text_settings(text, chosen)
    if not is_plain(text.tokenizer):
        settings.setdefault("concatenation", 0.0)
    settings = defaults.default_settings(settings, text.pairs.lengths, rate, fine_tuning=bool(base))
    if "valid_pairs" in settings.keys() - chosen.keys():  # it is for each set, and time is short
        total, sets = settings["valid_pairs"], max(len(text.valid_sets), 1)
        settings["valid_pairs"] = max(total // sets, min(total, FEWEST_SCORED))
    most = settings.get("valid_pairs", TrainConfig.valid_pairs)
    scored = sum(min(len(each.pairs), most) for each in text.valid_sets)
    return {"keep_by": defaults.default_keep_by(scored, len(text.pairs))} | settings


def _text_settings(text: PreparedText, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """What the corpus tells `translate`. Fine-tuning never bans more than its base did."""
    targets = [text.pairs[i][1].tolist() for i in spread(len(text.pairs), 5000)]
    sides = zip(*text.split.training.sample(100), strict=True)
    is_language = all(any(map(str.isalpha, "".join(side))) for side in sides)
    ngram = defaults.default_no_repeat_ngram(targets, len(text.pairs))
    before = chosen.get("no_repeat_ngram", ngram)
    first, *others = directions = list(text.tokenizers)
    two_languages = any(each.name and each != each.back for each in directions)
    return {
        "translates": is_language and (two_languages or chosen.get("translates", True)),
        "no_repeat_ngram": max(ngram, before) if is_language and ngram and before else None,
        "language_pair": None if others else first.name,
    }


def vocabulary_settings(tokenizer: Tokenizer) -> dict[str, int]:
    sizes = dict.fromkeys(("src_vocab_size", "tgt_vocab_size"), tokenizer.vocab_size)
    return sizes | {name: getattr(tokenizer, name) for name in ("pad_id", "start_id", "eos_id")}


def on_top_of(base: SavedConfig, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """The settings for fine-tuning `base`, whose architecture and tokenizer are fixed."""
    fixed = {name: value for name, value in base.table().items() if name not in TUNABLE}
    if base.search.longest_output:  # the new pairs may be longer
        fixed["longest_output"] = None
    clashes = [name for name in chosen if name in fixed and chosen[name] != fixed[name]]
    clashes += chosen.keys() & {"vocab_size", "tokenizer", "retrain_tokenizer"}
    if clashes:
        raise InputError(
            "--init-from keeps that model's architecture and tokenizer; leave out "
            + ", ".join(map(flag, clashes))
        )
    return fixed | dict(chosen)

"""Every setting, declared once: its type, default, range and help.

The command line's options, the keys of `--config` and the keywords of `train` all come from here.
"""

import difflib
import math
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from flax_transformer.errors import InputError


def setting(default: Any, help: str, *, least: float = 1, below: float = math.inf) -> Any:
    """A field that users may set. A number must lie in [least, below)."""
    return field(default=default, metadata={"help": help, "least": least, "below": below})


def size(default: int | None, help: str) -> Any:
    return setting(default, help, below=2**31)


def fraction(default: float | None, help: str) -> Any:
    return setting(default, help, least=0, below=1)


def for_each_corpus(metavar: str, help: str, *, least: float = 1) -> Any:
    """A list, with one entry for every --data."""
    return field(default=None, metadata={"help": help, "least": least, "metavar": metavar})


def option(metavar: str, help: str) -> Any:
    """A field for an option that is not a setting of the run. With no `metavar`, it is a flag."""
    return field(default=None, metadata={"help": help, "metavar": metavar})


POSITIVE = math.ulp(0)

Precision = Literal["auto", "float32", "bf16"]

BEAM = 4  # of `translate` and `evaluate`
LENGTH_PENALTY = 1.0  # of a model that has not had one fitted
BANNED_LOGIT = -1e4  # of a token that is never written; float16 holds it, and 0 times it is 0
STATE_BYTES = 16  # for each parameter: the weight, its gradient and Adam's two moments, in float32


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The architecture. The plain fields follow from the tokenizer and the corpus."""

    src_vocab_size: int
    tgt_vocab_size: int
    embed_dim: int = size(512, "Width of the model.")
    num_layers: int = size(6, "Layers in the encoder, and by default in the decoder.")
    num_decoder_layers: int | None = size(None, "Layers in the decoder.")
    num_heads: int = setting(8, "Attention heads; they must divide the width.")
    ff_dim: int | None = size(None, "Width of the feed-forward.")
    dropout: float = fraction(0.1, "Dropout on embeddings and residual branches.")
    inner_dropout: float | None = fraction(None, "Dropout inside attention and the feed-forward.")
    pre_norm: bool = setting(True, "Normalise before each sublayer, not after its residual.")
    final_norm: bool | None = setting(None, "End each stack with a norm; by default if pre-norm.")
    embed_norm: bool = setting(False, "Normalise the embeddings, as BART does.")
    norm: Literal["layer", "rms"] = setting("layer", "LayerNorm or RMSNorm.")
    positions: Literal["sinusoidal", "learned", "rotary", "relative", "fairseq"] = setting(
        "sinusoidal", "How the model is told each token's place."
    )
    activation: Literal["relu", "gelu", "gelu_tanh", "silu"] = setting(
        "relu", "The feed-forward's activation."
    )
    gated: bool = setting(False, "Gate the feed-forward, as in SwiGLU and GEGLU.")
    qk_norm: bool = setting(False, "Normalise each head's queries and keys.")
    bias: bool = setting(True, "Add a bias in each projection.")
    tie_embeddings: bool = setting(True, "Share one table among source, target and output.")
    scale_embeddings: bool = setting(True, "Multiply embeddings by sqrt(width).")
    output_bias: bool = setting(False, "Add a bias to the logits.")
    embed_init: Literal["normal", "xavier"] = setting(
        "normal", "How embeddings start: deviation 1/sqrt(width), or Xavier-uniform."
    )
    max_length: int = setting(256, "Most tokens in a sentence.", least=2, below=2**31)
    head_size: int | None = None  # see `head_width`
    norm_eps: float = 1e-5
    relative_buckets: int = 32  # for the distances between tokens, with relative positions
    relative_distance: int = 128  # from which on all share the last bucket
    share_inputs: bool = False  # one table for source and target, even if the output has its own
    output_vocab_size: int | None = None  # see `num_outputs`
    pad_id: int = 1
    start_id: int = 0  # the decoder's first input
    eos_id: int = 2
    forced_first_id: int | None = None  # BART's first output is always <s>
    output_ratio: float = 2.0  # see `output_limit`
    longest_output: int | None = None  # see `greedy_limit`
    length_penalty: float = LENGTH_PENALTY  # beam search divides by the length to this power
    no_repeat_ngram: int | None = None  # no run of this many tokens is written twice
    renormalize: bool = False  # search shares out the probability of the tokens that it bans
    language_pair: str | None = None  # such as en:zh, if the corpus named its languages
    translates: bool = True  # or it may do another job, and gets its text whole and as typed

    def __post_init__(self) -> None:
        _check_fields(self)
        if not self.head_size and self.embed_dim % self.num_heads:
            raise InputError(
                f"num_heads {self.num_heads} does not divide embed_dim {self.embed_dim}; "
                "change --num-heads or --embed-dim"
            )
        if self.positions == "rotary" and self.head_width % 2:
            raise InputError(
                f"rotary positions turn pairs of features, but a head has {self.head_width}; "
                "change --num-heads or --embed-dim"
            )
        if self.num_outputs > self.tgt_vocab_size:
            raise InputError(f"output_vocab_size {self.num_outputs} is more than tgt_vocab_size")
        smallest = min(self.src_vocab_size, self.num_outputs)
        if smallest <= max(self.pad_id, self.start_id, self.eos_id):
            raise InputError(f"a vocabulary of {smallest} does not hold the special tokens' ids")

    @property
    def decoder_layers(self) -> int:
        return self.num_decoder_layers or self.num_layers

    @property
    def head_width(self) -> int:
        return self.head_size or self.embed_dim // self.num_heads

    @property
    def hidden_dim(self) -> int:
        return self.ff_dim or 4 * self.embed_dim

    @property
    def inner_rate(self) -> float:
        return self.dropout if self.inner_dropout is None else self.inner_dropout

    @property
    def has_final_norm(self) -> bool:
        return self.pre_norm if self.final_norm is None else self.final_norm

    @property
    def shares_source_embedding(self) -> bool:
        wanted = self.tie_embeddings or self.share_inputs
        return wanted and self.src_vocab_size == self.tgt_vocab_size

    @property
    def num_outputs(self) -> int:
        """The model writes only the ids below this. Later ones occur in sources alone."""
        return self.output_vocab_size or self.tgt_vocab_size

    @property
    def greedy_limit(self) -> int:
        """Most tokens in a greedy translation: one number, so that other libraries can match it."""
        return min(self.max_length, self.longest_output or self.max_length)

    def output_limit(self, source_length: int) -> int:
        """Most tokens in a hypothesis of beam search, whose cost grows with this limit."""
        return min(self.max_length, math.ceil(self.output_ratio * source_length) + 16)


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """How text is read, filtered, mixed and tokenized."""

    columns: str | None = setting(None, "Source and target columns, A,B: names or numbers from 1.")
    encoding: str | None = setting(None, "Encoding of text files that are not UTF-8 or UTF-16.")
    separator: str | None = setting(None, "What separates columns in text; by default, detected.")
    quoted: bool | None = setting(None, "Whether quotes enclose cells; by default, detected.")
    as_text: bool = setting(False, "Read lines that look like markup, times or scores as text.")
    drop_duplicates: bool = setting(False, "Keep only the first of identical pairs.")
    max_length_ratio: float | None = setting(None, "Drop pairs more lopsided than this.")
    vocab_size: int = setting(10_000, "Most entries in the vocabulary.", least=261)
    tokenizer: str | None = setting(None, "Use this Hugging Face tokenizer: a name or a folder.")
    retrain_tokenizer: str | None = setting(None, "Retrain this Hugging Face tokenizer.")
    prefix: str | None = setting(None, "Text that goes before every source, such as T5's task.")
    extend_vocab: bool = setting(True, "With --init-from, add the tokens that the corpus needs.")
    languages: list[str] | None = for_each_corpus(
        "SRC:TGT", "A corpus's languages, once for every --data; by default, those that it names."
    )
    weight: list[float] | None = for_each_corpus(
        "W",
        "A corpus's share of the pairs, once for every --data; by default, its size.",
        least=POSITIVE,
    )
    both_ways: bool = setting(False, "Also train each corpus from its targets to its sources.")

    def __post_init__(self) -> None:
        _check_fields(self)
        _check_at_most_one(self, "tokenizer", "retrain_tokenizer")
        for each in self.languages or ():
            if not re.fullmatch(r"[\w-]+:[\w-]+", each):
                raise InputError(
                    f"--languages takes a source and a target, such as en:de, not {each!r}; "
                    "repeat it for every --data"
                )

    @property
    def is_mixture(self) -> bool:
        """Whether each corpus has a direction and a weight of its own, or all are joined."""
        return bool(self.languages or self.weight or self.both_ways)

    def check_corpora(self, count: int) -> None:
        for name in ("languages", "weight"):
            if (given := getattr(self, name)) is not None and len(given) != count:
                raise InputError(
                    f"found {len(given)} {flag(name)} for {count} --data; give one for every "
                    "--data, in their order, or none"
                )


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The budget, the batches and the optimizer."""

    epochs: int | None = setting(None, "Train for this many passes over the corpus.")
    steps: int | None = setting(None, "Train for this many optimizer steps.")
    minutes: float | None = setting(None, "End the whole command within this time.", least=POSITIVE)
    seed: int = setting(0, "Fixes the weights, batches and dropout.", least=0, below=2**31)
    batch_tokens: int = setting(2048, "Source and target slots in one optimizer step.", least=8)
    batch_pairs: int | None = setting(None, "Pad batches of this many random pairs; do not pack.")
    variation: float = fraction(0.0, "Share of pairs varied in quotes, case and spans to copy.")
    concatenation: float = fraction(0.0, "Chance that a pair continues the one before in its row.")
    accumulate: int = setting(1, "Cut each batch into this many parts, to save memory.")
    branch_init: float = setting(0.3, "Start each sublayer's last matrix at this scale.", least=0)
    optimizer: Literal["adamw", "muon"] = setting(
        "adamw", "muon steps the layers' matrices by Muon, and all else by AdamW."
    )
    lora: int | None = size(None, "With --init-from, train only updates of this rank.")
    lr: float = setting(1e-3, "Peak learning rate.", least=POSITIVE)
    warmup: float = fraction(0.05, "Share of the run over which the rate rises.")
    num_cycles: float = setting(0.5, "Cosine waves after warm-up; 0.5 falls to 0 once.", least=0)
    beta1: float = fraction(0.9, "Decay of Adam's first moment.")
    beta2: float = fraction(0.98, "Decay of Adam's second moment.")
    adam_eps: float = setting(1e-9, "Added to Adam's denominator.", least=POSITIVE)
    weight_decay: float = setting(0.01, "AdamW's decay, on every weight.", least=0)
    clip_norm: float = setting(1.0, "Largest gradient norm; 0 for no clipping.", least=0)
    label_smoothing: float = fraction(
        0.1, "Probability spread over all that the model may write; 0 for a pretrained model."
    )
    precision: Precision = setting(  # noqa: RUF009
        "auto", "Precision of products; auto is bf16 on a processor that has it."
    )
    fused_attention: bool = setting(True, "Use cuDNN's attention where its limits allow.")
    remat: bool = setting(False, "Redo each layer in the backward pass, to save memory.")
    shard_weights: bool = setting(False, "Split weights and optimizer state over the devices.")
    eval_every: int | None = setting(None, "Validate every this many steps.")
    valid_pairs: int = setting(1000, "Most pairs of each validation set scored in training.")
    keep_by: Literal["bleu", "chrf", "loss"] = setting(
        "bleu", "The validation score that picks the weights to keep."
    )
    patience: int | None = setting(None, "Stop after this many validations with no gain.")
    checkpoint_every: int | None = setting(None, "Save a checkpoint every this many steps.")
    tensorboard: bool = setting(False, "Also write the metrics for TensorBoard.")
    new_tokens: int = 0  # how many of each table's last rows fine-tuning added

    def __post_init__(self) -> None:
        _check_fields(self)
        _check_at_most_one(self, "epochs", "steps")  # --minutes caps either


READING = ("columns", "encoding", "separator", "quoted", "as_text")  # how a file becomes pairs
MIXING = ("languages", "weight", "both_ways")
CORPORA = ("data", "valid")  # not settings, but a file of settings may name them
BUDGETS = ("epochs", "steps", "minutes")

SETTINGS = {
    each.name: each
    for config in (DataConfig, ModelConfig, TrainConfig)
    for each in fields(config)
    if each.metadata
}

# What `train` changes in the classic Transformer, unless only that could be exported.
T5_FORM: dict[str, Any] = {
    "positions": "relative",
    "norm": "rms",
    "bias": False,
    "gated": True,
    "activation": "silu",
}
CLASSIC_FORM = {name: SETTINGS[name].default for name in T5_FORM}

# `train` fits these to the corpus and the budget, by the rules of `jobs/defaults.py`. Their
# defaults above serve `create_model` and a loop of one's own.
BY_RULE = (
    *("vocab_size", "embed_dim", "num_layers", "num_heads", "ff_dim", "dropout", "inner_dropout"),
    *("batch_tokens", "optimizer", "lr", "weight_decay", "valid_pairs", "keep_by"),
    *("variation", "concatenation"),
    *T5_FORM,
)

PRESETS: dict[str, dict[str, Any]] = {
    "tutorial": {
        **CLASSIC_FORM,
        "embed_dim": 512,
        "num_layers": 6,
        "num_heads": 8,
        "dropout": 0.1,
        "inner_dropout": None,
        "embed_init": "xavier",
        "branch_init": 1.0,
        "max_length": 128,
        "vocab_size": 10_000,
        "batch_pairs": 128,
        "variation": 0.0,
        "concatenation": 0.0,
        "optimizer": "adamw",
        "lr": 1e-3,
        "warmup": 0.1,
        "weight_decay": 0.01,
        "clip_norm": 0.0,
        "label_smoothing": 0.1,
        "keep_by": "bleu",
        "epochs": 10,
    },
}


def gather_settings(
    options: Mapping[str, Any], preset: str | None = None, file: str | Path | None = None
) -> dict[str, Any]:
    """What the user chose, checked: options win over the file, and the file over the preset."""
    if preset is not None and preset not in PRESETS:
        raise InputError(f"there is no preset {preset!r}; choose from: {', '.join(PRESETS)}")
    table = _read_toml(Path(file)) if file else {}
    in_file = _checked({name: table[name] for name in table if name not in CORPORA}, f" in {file}")
    given = _checked({name: value for name, value in options.items() if value is not None}, "")
    # The user's minutes cap the user's epochs or steps, but replace those of a preset.
    own = _overlaid(in_file, given, ("epochs", "steps"))
    chosen = _overlaid(PRESETS[preset] if preset else {}, own, BUDGETS)
    if {"batch_tokens", "batch_pairs"} <= chosen.keys():
        raise InputError("give only one of --batch-tokens, --batch-pairs")
    DataConfig(**settings_of(DataConfig, chosen))
    TrainConfig(**settings_of(TrainConfig, chosen))
    if {"embed_dim", "num_heads"} <= chosen.keys():
        ModelConfig(src_vocab_size=3, tgt_vocab_size=3, **settings_of(ModelConfig, chosen))
    return chosen


def corpora_in(file: str | Path | None, name: str) -> list[str]:
    """What a file of settings gives as `data` or as `valid`."""
    found = _listed(_read_toml(Path(file)).get(name, [])) if file else []
    if not all(isinstance(each, str) for each in found):
        raise InputError(f"{name} in {file} must be text or a list of texts, not {found!r}")
    return found


def settings_of(config: type, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `settings` that are fields of the class `config`."""
    return {each.name: settings[each.name] for each in fields(config) if each.name in settings}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def cache_folder() -> Path:
    """Where downloads, tokenized corpora and compiled programs are kept. It is safe to delete."""
    if chosen := os.environ.get("FLAX_TRANSFORMER_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flax-transformer"


def _overlaid(
    under: Mapping[str, Any], over: Mapping[str, Any], budgets: Sequence[str]
) -> dict[str, Any]:
    """Both tables in one. A budget or a batch's size in `over` displaces its rivals in `under`."""
    for rivals in (budgets, ("batch_tokens", "batch_pairs")):
        if over.keys() & rivals:
            under = {name: value for name, value in under.items() if name not in rivals}
    return {**under, **over}


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the settings in {path}: {error}") from error


def _checked(settings: Mapping[str, Any], where: str) -> dict[str, Any]:
    checked = {}
    for name, value in settings.items():
        if name not in SETTINGS:
            close = difflib.get_close_matches(name, SETTINGS, n=1)
            hint = f"did you mean {close[0]!r}?" if close else "`train --help` lists the settings"
            raise InputError(f"unknown setting {name!r}{where}; {hint}")
        checked[name] = _checked_value(SETTINGS[name], value, where)
    return checked


def _check_fields(config: Any) -> None:
    for each in fields(config):
        object.__setattr__(config, each.name, _checked_value(each, getattr(config, each.name)))


def _checked_value(declared: Any, value: Any, where: str = "", kinds: tuple = ()) -> Any:
    """`value` as a plain Python value of the declared type, or an error that names the setting."""
    kinds = kinds or get_args(declared.type) or (declared.type,)
    if value is None and type(None) in kinds:
        return None
    if get_origin(kinds[0]) is list:
        return [_checked_value(declared, it, where, get_args(kinds[0])) for it in _listed(value)]
    if get_origin(declared.type) is Literal:
        valid, wanted = value in kinds, "one of " + ", ".join(kinds)
    elif bool in kinds:
        valid, wanted = isinstance(value, bool), "true or false"
    elif str in kinds:
        valid, wanted = isinstance(value, str | Path), "text"
    else:
        least, below = declared.metadata.get("least", 0), declared.metadata.get("below", math.inf)
        number, wanted = (Integral, "a whole number") if int in kinds else (Real, "a number")
        valid = isinstance(value, number) and not isinstance(value, bool) and least <= value < below
        wanted += " above 0" if least == POSITIVE else f" of at least {least}"
        wanted += f" and below {below}" if below < math.inf else ""
    if not valid:
        name = f"{declared.name} ({flag(declared.name)})" if declared.metadata else declared.name
        raise InputError(f"{name}{where} must be {wanted}, not {value!r}")
    return kinds[0](value) if isinstance(kinds[0], type) else value


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _check_at_most_one(config: Any, *names: str) -> None:
    given = [flag(name) for name in names if getattr(config, name) is not None]
    if len(given) > 1:
        raise InputError(f"give only one of {', '.join(given)}")

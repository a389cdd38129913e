"""The settings that a user may choose, from options, a file and a preset."""

import difflib
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from flax_transformer.config.data import DataConfig
from flax_transformer.config.fields import checked_value, listed, settings_of
from flax_transformer.config.model import ModelConfig
from flax_transformer.config.training import BUDGETS, TrainConfig
from flax_transformer.errors import InputError

CORPORA = ("data", "valid", "train_only")  # not settings, but a file of settings may name them

SETTINGS = {
    each.name: each
    for config in (DataConfig, ModelConfig, TrainConfig)
    for each in fields(config)
    if each.metadata
}

# The defaults of `ModelConfig` are the classic Transformer. `train` changes these, as T5 did.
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
    "classic": CLASSIC_FORM,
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
    """What a file of settings gives as one of `CORPORA`."""
    found = listed(_read_toml(Path(file)).get(name, [])) if file else []
    if not all(isinstance(each, str) for each in found):
        raise InputError(f"{name} in {file} must be text or a list of texts, not {found!r}")
    return found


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
        checked[name] = checked_value(SETTINGS[name], value, where)
    return checked

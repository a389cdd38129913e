"""What a user asks of `train`: corpora, and settings from options, a file and a preset."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from flax_transformer.config.data import DataConfig
from flax_transformer.config.fields import checked_value, listed, settings_of
from flax_transformer.config.model import ModelConfig
from flax_transformer.config.presets import PRESETS, T5_FORM
from flax_transformer.config.saved import Settings
from flax_transformer.config.training import BUDGETS, TrainConfig
from flax_transformer.errors import InputError

Config = TypeVar("Config", DataConfig, ModelConfig, TrainConfig)
Source = Any  # what --data takes, a `Dataset`, or any iterable of pairs

CORPORA = ("data", "valid", "train_only")  # not settings, but a file of settings may name them
SETTINGS = {
    each.name: each
    for config in (DataConfig, ModelConfig, TrainConfig)
    for each in fields(config)
    if each.metadata
}


def _provisional(choices: Mapping[str, Any]) -> Settings:
    """Settings before the corpus is read, with stand-ins for the sizes that will follow from it."""
    head_size = None if {"embed_dim", "num_heads"} <= choices.keys() else 2
    stand_ins = {"src_vocab_size": 3, "tgt_vocab_size": 3, "head_size": head_size}
    return Settings.from_table({**stand_ins, **T5_FORM, **choices})


@dataclass(frozen=True)
class Request:
    data: list[Source] = field(default_factory=list)
    valid: list[Source] = field(default_factory=list)
    train_only: list[Source] = field(default_factory=list)
    init_from: str | Path | None = None
    settings: Settings = field(default=_provisional({}))
    chosen: frozenset[str] = frozenset()  # the settings that the user named; rules may set the rest

    @classmethod
    def of(
        cls,
        data: Source = None,
        valid: Source = None,
        *,
        train_only: Source = None,
        init_from: str | Path | None = None,
        preset: str | None = None,
        config: str | Path | None = None,
        **options: Any,
    ) -> Self:
        """From the options of `train`."""
        file = SettingsFile.read(config) if config else SettingsFile({}, {})
        return cls(
            _sources(data) or file.corpora.get("data", []),
            _sources(valid) or file.corpora.get("valid", []),
            _sources(train_only) or file.corpora.get("train_only", []),
            init_from,
        ).choosing(gather_settings(options, preset, file.settings))

    def choosing(self, choices: Mapping[str, Any]) -> Self:
        return replace(self, settings=_provisional(choices), chosen=frozenset(choices))

    def moved_to(self, other: "Request") -> Self:
        """With the corpora of `other`, as far as it names any."""
        return replace(self, **{it: getattr(other, it) or getattr(self, it) for it in CORPORA})

    def choices(self) -> dict[str, Any]:
        """The chosen settings with their values, to record or to show."""
        return {name: it for name, it in self.settings.table().items() if name in self.chosen}

    def fill(self, config: Config, **by_rule: Any) -> Config:
        """`config` with the values that rules suggest, except where the user chose others."""
        return replace(config, **by_rule | settings_of(type(config), self.choices()))


class SettingsFile(NamedTuple):
    """What a `--config` file says, checked."""

    corpora: dict[str, list[str]]
    settings: dict[str, Any]

    @classmethod
    def read(cls, file: str | Path) -> Self:
        try:
            table = tomllib.loads(Path(file).read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read the settings in {file}: {error}") from error
        corpora = {name: listed(table.pop(name, [])) for name in CORPORA}
        for name, found in corpora.items():
            if not all(isinstance(each, str) for each in found):
                raise InputError(f"{name} in {file} must be text or a list of texts, not {found!r}")
        return cls(corpora, _checked(table, f" in {file}"))


def gather_settings(
    options: Mapping[str, Any], preset: str | None = None, in_file: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """What the user chose, checked: options win over the file, and the file over the preset."""
    if preset is not None and preset not in PRESETS:
        raise InputError(f"there is no preset {preset!r}; choose from: {', '.join(PRESETS)}")
    given = _checked({name: value for name, value in options.items() if value is not None}, "")
    # The user's minutes cap the user's epochs or steps, but replace those of a preset.
    own = _overlaid(in_file or {}, given, ("epochs", "steps"))
    choices = _overlaid(PRESETS[preset] if preset else {}, own, BUDGETS)
    if {"batch_tokens", "batch_pairs"} <= choices.keys():
        raise InputError("give only one of --batch-tokens, --batch-pairs")
    _provisional(choices)  # which refuses settings that contradict each other
    return choices


def _overlaid(
    under: Mapping[str, Any], over: Mapping[str, Any], budgets: Sequence[str]
) -> dict[str, Any]:
    """Both tables in one. A budget or a batch's size in `over` displaces its rivals in `under`."""
    for rivals in (budgets, ("batch_tokens", "batch_pairs")):
        if over.keys() & rivals:
            under = {name: value for name, value in under.items() if name not in rivals}
    return {**under, **over}


def _checked(settings: Mapping[str, Any], where: str) -> dict[str, Any]:
    for name in settings.keys() - SETTINGS:
        close = difflib.get_close_matches(name, SETTINGS, n=1)
        hint = f"did you mean {close[0]!r}?" if close else "`train --help` lists the settings"
        raise InputError(f"unknown setting {name!r}{where}; {hint}")
    return {name: checked_value(SETTINGS[name], value, where) for name, value in settings.items()}


def _sources(given: Source) -> list[Source]:
    if isinstance(given, list | tuple) and given and all(map(_is_corpus, given)):
        return list(given)
    return [] if given is None else [given]


def _is_corpus(item: Any) -> bool:
    """Whether an item of a list is a corpus of its own, and not one pair."""
    if isinstance(item, list | tuple):
        return bool(item) and isinstance(item[0], list | tuple | Mapping)
    is_table = hasattr(item, "with_format") or hasattr(item, "itertuples")
    return is_table or isinstance(item, str | Path | Iterator)

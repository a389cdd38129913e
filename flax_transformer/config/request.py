"""What a user asks of `train`, and the settings that it comes to."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from flax_transformer.config.data import DataConfig
from flax_transformer.config.fields import settings_of
from flax_transformer.config.model import ModelConfig
from flax_transformer.config.options import corpora_in, gather_settings
from flax_transformer.config.saved import SavedConfig, TextConfig
from flax_transformer.config.search import SAVED_SEARCH, SearchConfig
from flax_transformer.config.training import TrainConfig

Config = TypeVar("Config", DataConfig, ModelConfig, TrainConfig)
Source = Any  # what --data takes, a `Dataset`, or any iterable of pairs


@dataclass(frozen=True)
class Choices:
    """The settings that the user named, each one checked. All others follow from rules."""

    values: Mapping[str, Any] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def get(self, name: str, default: Any = None) -> Any:
        return self.values.get(name, default)

    def over(self, defaults: Config) -> Config:
        """`defaults`, with every choice that is one of its fields."""
        return replace(defaults, **settings_of(type(defaults), self.values))


@dataclass(frozen=True)
class Request:
    data: list[Source] = field(default_factory=list)
    valid: list[Source] = field(default_factory=list)
    train_only: list[Source] = field(default_factory=list)
    init_from: str | Path | None = None
    chosen: Choices = field(default_factory=Choices)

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
        **settings: Any,
    ) -> Self:
        """From the options of `train`."""
        chosen = Choices(gather_settings(settings, preset, config))
        return cls(
            _sources(data) or corpora_in(config, "data"),
            _sources(valid) or corpora_in(config, "valid"),
            _sources(train_only) or corpora_in(config, "train_only"),
            init_from,
            chosen,
        )


@dataclass(frozen=True)
class Settings:
    """Every setting of a run. Its run.json holds them as one flat table."""

    data: DataConfig
    model: ModelConfig
    search: SearchConfig
    text: TextConfig
    train: TrainConfig

    @classmethod
    def from_table(cls, table: Mapping[str, Any]) -> Self:
        return cls(
            DataConfig(**settings_of(DataConfig, table)),
            ModelConfig(**settings_of(ModelConfig, table)),
            SearchConfig(**{name: table[name] for name in SAVED_SEARCH if name in table}),
            TextConfig(**settings_of(TextConfig, table)),
            TrainConfig(**settings_of(TrainConfig, table)),
        )

    @property
    def saved(self) -> SavedConfig:
        return SavedConfig(self.model, self.search, self.text)

    def table(self) -> dict[str, Any]:
        return asdict(self.data) | self.saved.table() | asdict(self.train)


def _sources(given: Source) -> list[Source]:
    if given is None:
        return []
    if isinstance(given, list | tuple) and given and all(map(_is_corpus, given)):
        return list(given)
    return [given]


def _is_corpus(item: Any) -> bool:
    """Whether an item of a list is a corpus of its own, and not one pair."""
    if isinstance(item, list | tuple):
        return bool(item) and isinstance(item[0], list | tuple | Mapping)
    is_table = hasattr(item, "with_format") or hasattr(item, "itertuples")
    return is_table or isinstance(item, str | Path | Iterator)

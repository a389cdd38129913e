"""The settings of a model and of a run. config.json and run.json hold them as flat tables."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

from flax_transformer.config.data import DataConfig
from flax_transformer.config.fields import check_fields, settings_of
from flax_transformer.config.model import ModelConfig
from flax_transformer.config.search import SAVED_SEARCH, SearchConfig
from flax_transformer.config.training import TrainConfig


@dataclass(frozen=True, kw_only=True)
class TextConfig:
    """What a translator must know of a model to prepare text for it."""

    language_pair: str | None = None  # such as en:zh, if the corpus named its languages
    translates: bool = True  # or it may do another job, and gets its text whole and as typed
    copies_spans: bool = True  # false if the corpus's targets do not keep their sources' tags
    copies_numbers: bool = False  # true if it learnt from a corpus that converts no numbers

    def __post_init__(self) -> None:
        check_fields(self)


def _search_settings(table: Mapping[str, Any]) -> dict[str, Any]:
    return {name: table[name] for name in SAVED_SEARCH if name in table}


class SavedConfig(NamedTuple):
    model: ModelConfig
    search: SearchConfig = SearchConfig()
    text: TextConfig = TextConfig()

    @classmethod
    def from_table(cls, table: Mapping[str, Any]) -> Self:
        """A key that is none of theirs raises a `TypeError`."""
        search, text = _search_settings(table), settings_of(TextConfig, table)
        model = {name: table[name] for name in table if name not in search | text}
        return cls(ModelConfig(**model), SearchConfig(**search), TextConfig(**text))

    def table(self) -> dict[str, Any]:
        search = {name: getattr(self.search, name) for name in SAVED_SEARCH}
        return asdict(self.model) | search | asdict(self.text)


@dataclass(frozen=True)
class Settings:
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
            SearchConfig(**_search_settings(table)),
            TextConfig(**settings_of(TextConfig, table)),
            TrainConfig(**settings_of(TrainConfig, table)),
        )

    @property
    def saved(self) -> SavedConfig:
        return SavedConfig(self.model, self.search, self.text)

    def table(self) -> dict[str, Any]:
        return asdict(self.data) | self.saved.table() | asdict(self.train)

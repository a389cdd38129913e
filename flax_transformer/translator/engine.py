"""What a translator needs of a model: to search and to score token ids."""

from collections.abc import Collection, Sequence
from typing import Protocol

from flax_transformer.config import ModelConfig, SearchConfig
from flax_transformer.decoding.hypothesis import Hypothesis

Ids = Sequence[int]


class Engine(Protocol):
    @property
    def runs_in_background(self) -> bool:
        """Whether several threads gain by searching at once."""

    @property
    def config(self) -> ModelConfig: ...

    def starting_with(self, start_id: int) -> "Engine":
        """The same weights with another start token, which is how mBART is told its language."""

    def search(
        self,
        sources: Sequence[Ids],
        search: SearchConfig,
        banned: Sequence[Collection[int]] = (),
        seeds: Sequence[int] = (),
    ) -> list[list[Hypothesis]]:
        """Each source's best hypotheses, best first. Each may have `banned` ids and a seed."""

    def score(self, pairs: Sequence[tuple[Ids, Ids]], search: SearchConfig) -> list[float]:
        """The log-probability of each target given its source, summed over its tokens."""

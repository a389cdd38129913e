"""The tokens that a search may not write."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool

from flax_transformer.config import ModelConfig, SearchConfig


class Bans(NamedTuple):
    """The fields of a `SearchConfig` that ban tokens. A compiled search depends on these alone."""

    forced_first_id: int | None = None
    no_repeat_ngram: int | None = None
    renormalize: bool = False

    @classmethod
    def of(cls, search: SearchConfig) -> Self:
        return cls(search.forced_first_id, search.no_repeat_ngram, search.renormalize)

    def mask(
        self, config: ModelConfig, is_first: Bool[Array, "..."], vocab: int
    ) -> Bool[Array, "... vocab"]:
        """True for each token that may not be written at a position, whatever came before."""
        ids = jnp.arange(vocab)
        never = SearchConfig(forced_first_id=self.forced_first_id).banned_ids(config)
        banned = jnp.isin(ids, jnp.array(never, jnp.int32))
        if self.forced_first_id is not None:
            banned |= is_first[..., None] & (ids != self.forced_first_id)
        return banned

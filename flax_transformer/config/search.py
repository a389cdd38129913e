"""How a model's translations are searched for."""

import math
from dataclasses import dataclass

from flax_transformer.config.fields import check_fields, setting, size
from flax_transformer.config.model import ModelConfig
from flax_transformer.config.training import Precision
from flax_transformer.errors import InputError


@dataclass(frozen=True)
class Sampling:
    """The model's probabilities are sharpened by `temperature`, then cut to `top_k` and `top_p`."""

    temperature: float = setting(1.0, "Divides the logits.", least=1e-9, most=1e9)
    top_k: int | None = size(None, "Sample among this many tokens.")
    top_p: float = setting(1.0, "Sample among tokens that add up to this.", least=1e-9, most=1)

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    """The fields in `SAVED_SEARCH` are saved with a model."""

    # A hypothesis's log-probability is divided by its length to this power.
    length_penalty: float = setting(1.0, "Favours longer hypotheses.", least=0, most=10)
    no_repeat_ngram: int | None = None  # no run of this many tokens is written twice
    output_ratio: float = 2.0  # see `output_limit`
    longest_output: int | None = None  # see `greedy_limit`
    forced_first_id: int | None = None  # such as the tag of the language to write
    renormalize: bool = False  # share out the probability of banned tokens among the others

    # These are chosen for each search.
    beam: int = size(4, "Hypotheses kept at each step; 1 is greedy.")
    n_best: int = size(1, "Hypotheses returned.")
    batch_size: int | None = size(None, "Sentences searched at once.")
    cut_short: bool = False  # hold greedy search to beam search's tighter limit, to save time
    sampling: Sampling | None = None
    precision: Precision = setting("float32", "In bf16, near ties depend on the batch.")

    def __post_init__(self) -> None:
        check_fields(self)
        if self.sampling and max(self.beam, self.n_best) > 1:
            raise InputError("--sample draws one translation; leave out --beam and --n-best")
        if self.n_best > self.beam:
            raise InputError(f"--n-best {self.n_best} needs a --beam of at least {self.n_best}")

    @property
    def has_one_limit(self) -> bool:
        """Whether every sentence gets `greedy_limit`, and not its own `output_limit`."""
        return self.beam == 1 and not self.cut_short

    def greedy_limit(self, model: ModelConfig) -> int:
        """Most tokens in a greedy translation: one number, so that other libraries can match it."""
        return min(model.max_length, self.longest_output or model.max_length)

    def output_limit(self, model: ModelConfig, source_length: int) -> int:
        """Most tokens in a hypothesis of beam search, whose cost grows with this limit."""
        return min(model.max_length, math.ceil(self.output_ratio * source_length) + 16)

    def banned_ids(self, model: ModelConfig) -> list[int]:
        """Tokens that no translation holds."""
        return sorted({model.pad_id, model.start_id} - {model.eos_id, self.forced_first_id})


SAVED_SEARCH = (
    *("length_penalty", "no_repeat_ngram", "output_ratio", "longest_output"),
    *("forced_first_id", "renormalize"),
)
BEAM, LENGTH_PENALTY = SearchConfig.beam, SearchConfig.length_penalty

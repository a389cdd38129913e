"""How a model's translations are searched for."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple, get_args

from flax_transformer.config.fields import check_fields, flag
from flax_transformer.config.model import ModelConfig
from flax_transformer.config.training import Precision
from flax_transformer.errors import InputError

# A higher power of a length could overflow float32.
RANGES = {"length_penalty": (0, 10), "temperature": (1e-9, 1e9), "top_p": (1e-9, 1)}


class Sampling(NamedTuple):
    """The model's probabilities are sharpened by `temperature`, then cut to `top_k` and `top_p`."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    # These are saved with a model.
    length_penalty: float = 1.0  # a hypothesis's log-probability is divided by length ** this
    no_repeat_ngram: int | None = None  # no run of this many tokens is written twice
    output_ratio: float = 2.0  # see `output_limit`
    longest_output: int | None = None  # see `greedy_limit`
    forced_first_id: int | None = None  # such as the tag of the language to write
    renormalize: bool = False  # share out the probability of banned tokens among the others

    # These are chosen for each search.
    beam: int = 4
    n_best: int = 1
    batch_size: int | None = None  # by default, as many as suit the length and the device
    cut_short: bool = False  # hold greedy search to beam search's tighter limit, to save time
    limit: int | None = None  # one limit on the length for every sentence, in benchmarks
    sampling: Sampling | None = None
    precision: Precision = "float32"  # in bf16, near ties depend on the batch

    def __post_init__(self) -> None:
        values = vars(self) | (self.sampling or Sampling())._asdict()
        for name in ("beam", "n_best", "batch_size", "top_k"):
            value = values[name]
            if value is None and name in ("batch_size", "top_k"):
                continue
            if not isinstance(value, Integral) or not 1 <= int(value) < 2**31:
                wanted = f"a whole number from 1 to {2**31 - 1:,}"
                raise InputError(f"{name} ({flag(name)}) must be {wanted}, not {value!r}")
        if self.precision not in get_args(Precision):
            wanted = "one of " + ", ".join(get_args(Precision))
            raise InputError(f"precision (--precision) must be {wanted}, not {self.precision!r}")
        if self.sampling and max(self.beam, self.n_best) > 1:
            raise InputError("--sample draws one translation; leave out --beam and --n-best")
        if self.n_best > self.beam:
            raise InputError(f"--n-best {self.n_best} needs a --beam of at least {self.n_best}")
        for name, (least, most) in RANGES.items():
            if not isinstance(value := values[name], Real) or not least <= float(value) <= most:
                wanted = f"from {least:g} to {most:g}"
                raise InputError(f"{name} ({flag(name)}) must be {wanted}, not {value!r}")
        check_fields(self, SAVED_SEARCH)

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

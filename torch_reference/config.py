"""The settings. They have the names and defaults of those in `flax_transformer.config`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin

BANNED_LOGIT = -1e4  # of a token that is never written
# These are saved with a model too, but the twin sees only token ids.
TEXT_SETTINGS = {"language_pair", "translates", "copies_spans", "copies_numbers"}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    src_vocab_size: int
    tgt_vocab_size: int
    embed_dim: int = 512
    num_layers: int = 6
    num_decoder_layers: int | None = None
    num_heads: int = 8
    ff_dim: int | None = None
    dropout: float = 0.1
    inner_dropout: float | None = None
    pre_norm: bool = True
    final_norm: bool | None = None
    embed_norm: bool = False
    norm: Literal["layer", "rms"] = "layer"
    positions: Literal["sinusoidal", "learned", "rotary", "relative", "fairseq"] = "sinusoidal"
    activation: Literal["relu", "gelu", "gelu_tanh", "silu"] = "relu"
    gated: bool = False
    qk_norm: bool = False
    bias: bool = True
    tie_embeddings: bool = True
    scale_embeddings: bool = True
    output_bias: bool = False
    embed_init: Literal["normal", "xavier"] = "normal"
    max_length: int = 256
    head_size: int | None = None  # see `head_width`
    norm_eps: float = 1e-5
    relative_buckets: int = 32  # for the distances between tokens, with relative positions
    relative_distance: int = 128  # from which on all share the last bucket
    share_inputs: bool = False  # one table for source and target, even if the output has its own
    output_vocab_size: int | None = None  # see `num_outputs`
    pad_id: int = 1
    start_id: int = 0  # the decoder's first input
    eos_id: int = 2

    def __post_init__(self) -> None:
        if self.num_heads < 1 or (not self.head_size and self.embed_dim % self.num_heads):
            raise ValueError(
                f"num_heads {self.num_heads} does not divide embed_dim {self.embed_dim}"
            )
        if self.positions == "rotary" and self.head_width % 2:
            raise ValueError(f"rotary positions need heads of even width, not {self.head_width}")
        for each in fields(self):
            value, choices = getattr(self, each.name), get_args(each.type)
            if get_origin(each.type) is Literal and value not in choices:
                raise ValueError(f"{each.name} must be one of {', '.join(choices)}, not {value!r}")
        for name, rate in (("dropout", self.dropout), ("inner_dropout", self.inner_rate)):
            if not 0 <= rate < 1:
                raise ValueError(f"{name} must be at least 0 and below 1, not {rate!r}")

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
    def num_outputs(self) -> int:
        """The model writes only the ids below this. Later ones occur in sources alone."""
        return self.output_vocab_size or self.tgt_vocab_size


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    """The settings of a search that are saved with a model."""

    length_penalty: float = 1.0  # beam search divides by the length to this power
    no_repeat_ngram: int | None = None  # no run of this many tokens is written twice
    output_ratio: float = 2.0  # see `output_limit`
    longest_output: int | None = None  # see `greedy_limit`
    forced_first_id: int | None = None  # such as the tag of the language to write
    renormalize: bool = False  # share out the probability of banned tokens among the others

    def greedy_limit(self, model: ModelConfig) -> int:
        """Most tokens in a greedy translation."""
        return min(model.max_length, self.longest_output or model.max_length)

    def output_limit(self, model: ModelConfig, source_length: int) -> int:
        """Most tokens in a hypothesis of beam search."""
        return min(model.max_length, math.ceil(self.output_ratio * source_length) + 16)

    def banned_ids(self, model: ModelConfig) -> list[int]:
        """Tokens that no translation holds."""
        return sorted({model.pad_id, model.start_id} - {model.eos_id, self.forced_first_id})


def split_settings(settings: Mapping[str, Any]) -> tuple[ModelConfig, SearchConfig]:
    """From one flat table, such as an export's config.json."""
    names = {each.name for each in fields(SearchConfig)}
    search = {name: value for name, value in settings.items() if name in names}
    model = {name: value for name, value in settings.items() if name not in names | TEXT_SETTINGS}
    return ModelConfig(**model), SearchConfig(**search)


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The optimizer and its schedule."""

    steps: int | None = None
    optimizer: Literal["adamw", "muon"] = "adamw"
    lr: float = 1e-3
    warmup: float = 0.05  # a share of the run
    num_cycles: float = 0.5
    beta1: float = 0.9
    beta2: float = 0.98
    adam_eps: float = 1e-9
    weight_decay: float = 0.01
    clip_norm: float = 1.0  # 0 for no clipping
    label_smoothing: float = 0.1

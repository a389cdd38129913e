"""The architecture."""

from dataclasses import dataclass
from typing import Literal

from flax_transformer.config.fields import check_fields, fraction, setting, size
from flax_transformer.errors import InputError

BANNED_LOGIT = -1e4  # of a token that is never written; float16 holds it, and 0 times it is 0


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Fields that are not a `setting` follow from the tokenizer, or from an imported model."""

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
        "sinusoidal", "How the model is told each token's position."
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

    def __post_init__(self) -> None:
        check_fields(self)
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

"""The whole model: token ids in, logits out."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from flax_transformer.config import BANNED_LOGIT, ModelConfig
from flax_transformer.errors import InputError
from flax_transformer.model.embeddings import make_table
from flax_transformer.model.masks import causal_mask, segment_mask, sentence_positions
from flax_transformer.model.stacks import Decoder, Encoder

Source = Int[Array, "batch source"]
Target = Int[Array, "batch target"]


class Transformer(nn.Module):
    """An encoder-decoder. `dtype` is the precision of compute; the weights are float32.

    `apply(..., mutable="intermediates")` also returns each attention's weights.
    """

    config: ModelConfig
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        config = self.config
        self.tgt_embedding = make_table(config.tgt_vocab_size, config)
        if not config.shares_source_embedding:
            self.src_embedding = make_table(config.src_vocab_size, config)
        if not config.tie_embeddings:
            self.output_embedding = make_table(config.tgt_vocab_size, config)
        if config.output_bias:
            self.bias = self.param("output_bias", nn.initializers.zeros, (config.tgt_vocab_size,))
        self.encoder = Encoder(config)
        self.decoder = Decoder(config)

    def __call__(
        self,
        src: Source,
        tgt: Target,
        train: bool = False,
        src_segments: Source | None = None,
        tgt_segments: Target | None = None,
    ) -> Float[Array, "batch target vocab"]:
        """Logits for the token after each of `tgt`. Without segments, a row is one sentence."""
        return self.logits(self.features(src, tgt, train, src_segments, tgt_segments))

    def features(
        self,
        src: Source,
        tgt: Target,
        train: bool = False,
        src_segments: Source | None = None,
        tgt_segments: Target | None = None,
    ) -> Float[Array, "batch target embed"]:
        """The decoder's output."""
        self.check_ids("src", src, self.config.src_vocab_size)
        self.check_ids("tgt", tgt, self.config.tgt_vocab_size)
        if src_segments is None:
            src_segments = self.one_sentence(src)
        if tgt_segments is None:
            # The start token is never padding, although Marian gives it that id.
            tgt_segments = self.one_sentence(tgt).at[:, 0].set(1)
        memory = self.encode(src, src_segments, train)
        return self.decode(memory, src_segments, tgt, tgt_segments, train)

    def encode(
        self, src: Source, segments: Source, train: bool
    ) -> Float[Array, "batch source embed"]:
        table = self.tgt_embedding if self.config.shares_source_embedding else self.src_embedding
        x = table(src).astype(self.dtype)
        mask = segment_mask(segments, segments)
        return self.encoder(x, sentence_positions(segments), mask, train)

    def decode(
        self,
        memory: Float[Array, "batch source embed"],
        src_segments: Source,
        tgt: Target,
        tgt_segments: Target,
        train: bool,
    ) -> Float[Array, "batch target embed"]:
        return self.decoder(
            self.tgt_embedding(tgt).astype(self.dtype),
            sentence_positions(tgt_segments),
            self.decoder.project(memory, sentence_positions(src_segments)),
            segment_mask(tgt_segments, tgt_segments) & causal_mask(tgt.shape[1]),
            segment_mask(tgt_segments, src_segments),
            train,
        )

    def logits(self, x: Float[Array, "... embed"]) -> Float[Array, "... vocab"]:
        """The tokens that the model never writes get `BANNED_LOGIT`."""
        kernel, bias = self.output_weights()
        logits = self.score_outputs(x, kernel)
        if bias is not None:
            logits = logits + bias
        banned = self.config.tgt_vocab_size - self.config.num_outputs
        padding = [(0, 0)] * (x.ndim - 1) + [(0, banned)]
        return jnp.pad(logits, padding, constant_values=BANNED_LOGIT)

    def output_weights(self) -> tuple[Float[Array, "embed outputs"], Array | None]:
        """The kernel and the bias of the tokens that the model writes."""
        table = self.tgt_embedding if self.config.tie_embeddings else self.output_embedding
        rows = self.config.num_outputs
        return table.embedding[:rows].T, self.bias[:rows] if self.config.output_bias else None

    @nn.nowrap
    def score_outputs(
        self, x: Float[Array, "... embed"], kernel: Float[Array, "embed outputs"]
    ) -> Float[Array, "... outputs"]:
        """x·kernel. The result is at least float32, since bf16 would blur close logits."""
        wide = jnp.promote_types(x.dtype, jnp.float32)
        return jnp.matmul(x, kernel.astype(x.dtype), preferred_element_type=wide)

    @nn.nowrap
    def one_sentence(self, ids: Int[Array, "batch length"]) -> Int[Array, "batch length"]:
        """Segment ids for rows that each hold one padded sentence."""
        if self.config.positions == "learned" and ids.shape[1] > self.config.max_length:
            raise InputError(
                f"rows of {ids.shape[1]} tokens are longer than the {self.config.max_length} "
                "learned positions; shorten them or raise max_length"
            )
        return jnp.asarray(ids != self.config.pad_id, jnp.int32)

    @nn.nowrap
    def check_ids(self, name: str, ids: Any, vocab_size: int) -> None:
        """Inside `jax.jit` the values are not known yet; an id too large then gives NaN."""
        if getattr(ids, "ndim", None) != 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
            found = jax.typeof(ids) if hasattr(ids, "shape") else f"a {type(ids).__name__}"
            raise InputError(
                f"{name} must be an array of integer ids with the shape [batch, length], not "
                f"{found}; a single sentence is an array of one row"
            )
        values = np.zeros(0) if isinstance(ids, jax.core.Tracer) else np.asarray(ids)
        if len(outside := values[(values < 0) | (values >= vocab_size)]):
            raise InputError(
                f"{name} holds the id {outside[0]}, but the vocabulary's ids are 0 to "
                f"{vocab_size - 1}; give the model the size of the tokenizer's vocabulary"
            )


def create_model(
    src_vocab_size: int, tgt_vocab_size: int, *, dtype: DTypeLike = jnp.float32, **settings: Any
) -> Transformer:
    """A Transformer as a Flax module. docs/model.md lists the `settings`."""
    config = ModelConfig(src_vocab_size=src_vocab_size, tgt_vocab_size=tgt_vocab_size, **settings)
    return Transformer(config, dtype)

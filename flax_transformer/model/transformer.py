"""The whole model: token ids in, logits out."""

from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from flax_transformer.config import BANNED_LOGIT, ModelConfig
from flax_transformer.errors import InputError
from flax_transformer.model.attention import KeyValues
from flax_transformer.model.embeddings import make_table
from flax_transformer.model.fast_paths import FastPaths, unrounded_logits
from flax_transformer.model.layers import Past
from flax_transformer.model.masks import causal_mask, segment_mask, sentence_positions
from flax_transformer.model.products import product
from flax_transformer.model.stacks import Decoder, Encoder

Source = Int[Array, "batch source"]
Target = Int[Array, "batch target"]


class Cache(NamedTuple):
    """What one decoding step hands to the next."""

    sources: list[KeyValues]
    source_mask: Bool[Array, "batch 1 source"]
    pasts: list[Past]


class Transformer(nn.Module):
    """An encoder-decoder. `dtype` is the precision of compute; the weights are float32.

    `apply(..., mutable="intermediates")` also returns each attention's weights.
    """

    config: ModelConfig
    dtype: DTypeLike = jnp.float32
    fast: FastPaths = FastPaths()

    def setup(self) -> None:
        config = self.config
        self.tgt_embedding = make_table(config.tgt_vocab_size, config)
        if not config.shares_source_embedding:
            self.src_embedding = make_table(config.src_vocab_size, config)
        if not config.tie_embeddings:
            self.output_embedding = make_table(config.tgt_vocab_size, config)
        if config.output_bias:
            self.bias = self.param("output_bias", nn.initializers.zeros, (config.tgt_vocab_size,))
        self.encoder = Encoder(config, self.fast)
        self.decoder = Decoder(config, self.fast)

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
        """The decoder's output. Training takes the loss from here, to avoid the full logits."""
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
        x, _ = self.decoder(
            self.tgt_embedding(tgt).astype(self.dtype),
            sentence_positions(tgt_segments),
            self.decoder.project(memory, sentence_positions(src_segments)),
            segment_mask(tgt_segments, tgt_segments) & causal_mask(tgt.shape[1]),
            segment_mask(tgt_segments, src_segments),
            train,
        )
        return x

    def logits(self, x: Float[Array, "... embed"]) -> Float[Array, "... vocab"]:
        logits = self.project_to_outputs(x, *self.output_weights())
        banned = self.config.tgt_vocab_size - self.config.num_outputs
        return jnp.pad(
            logits, [(0, 0)] * (x.ndim - 1) + [(0, banned)], constant_values=BANNED_LOGIT
        )

    def output_weights(
        self,
    ) -> tuple[Float[Array, "embed outputs"], Float[Array, "outputs"] | None]:
        """The kernel and bias of the tokens that the model writes. Nothing scores the others."""
        table = self.tgt_embedding if self.config.tie_embeddings else self.output_embedding
        rows = self.config.num_outputs
        bias = self.bias[:rows] if self.config.output_bias else None
        if self.fast.transposed:
            return self.get_variable("params", "output_kernel"), bias
        return table.embedding[:rows].T, bias

    @nn.nowrap
    def project_to_outputs(
        self,
        x: Float[Array, "... embed"],
        kernel: Float[Array, "embed outputs"],
        bias: Float[Array, "outputs"] | None,
    ) -> Float[Array, "... outputs"]:
        if x.dtype.itemsize < 4:
            logits = unrounded_logits(x, kernel.astype(x.dtype))
        else:
            tokens = x.reshape(-1, x.shape[-1])
            logits = product(tokens, kernel, self.fast).reshape(*x.shape[:-1], -1)
        return logits if bias is None else logits + bias

    # The next three methods serve decoding with a cache, which the twin does without.

    def read_source(self, src: Source, segments: Source) -> list[KeyValues]:
        """Each decoder layer's keys and values for the source, which decoding computes once."""
        memory = self.encode(src, segments, train=False)
        return self.decoder.project(memory, sentence_positions(segments))

    @nn.nowrap
    def empty_cache(self, batch: int, source: int, slots: int) -> Cache:
        """Room for `source` tokens and for `slots` target tokens in each row."""
        heads, layers = self.config.num_heads, self.config.decoder_layers

        def empty(length: int) -> KeyValues:
            zeros = jnp.zeros((batch, heads, length, self.config.head_width), self.dtype)
            return KeyValues(zeros, zeros)

        pasts = [Past(empty(slots), jnp.int32(0))] * layers
        return Cache([empty(source)] * layers, jnp.zeros((batch, 1, source), bool), pasts)

    def decode_step(
        self,
        tokens: Int[Array, "batch beams"],
        position: Int[Array, "batch"],
        visible: Bool[Array, "batch beams slots"],
        cache: Cache,
    ) -> tuple[Float[Array, "batch beams outputs"], Cache]:
        """Put `tokens` in the cache's next slots; each attends to the slots `visible` to it."""
        x = self.tgt_embedding(tokens).astype(self.dtype)
        positions = jnp.broadcast_to(position[:, None], tokens.shape)
        x, pasts = self.decoder(
            x, positions, cache.sources, visible, cache.source_mask, False, cache.pasts
        )
        logits = self.project_to_outputs(x, *self.output_weights())
        return logits, cache._replace(pasts=cast(list[Past], pasts))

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

"""The encoder and the decoder: positions, a stack of layers and a final norm."""

from collections.abc import Sequence

import flax.linen as nn
from jaxtyping import Array, Bool, Float, Int

from flax_transformer.config import ModelConfig
from flax_transformer.model.attention import KeyValues
from flax_transformer.model.embeddings import PositionalEncoding
from flax_transformer.model.fast_paths import FastPaths
from flax_transformer.model.layers import DecoderLayer, EncoderLayer, Past, Vectors
from flax_transformer.model.norm import make_norm
from flax_transformer.model.positions import Places, RelativeBias, offsets, rotary_waves


class Encoder(nn.Module):
    config: ModelConfig
    fast: FastPaths = FastPaths()

    def setup(self) -> None:
        self.positions = PositionalEncoding(self.config)
        if self.config.positions == "relative":
            self.relative = RelativeBias(self.config, causal=False)
        layer = nn.remat(EncoderLayer, static_argnums=(3,)) if self.fast.remat else EncoderLayer
        self.layers = [layer(self.config, self.fast) for _ in range(self.config.num_layers)]
        if self.config.has_final_norm:
            self.norm = make_norm(self.config)

    def __call__(
        self,
        x: Vectors,
        positions: Int[Array, "batch length"],
        mask: Bool[Array, "batch length length"],
        train: bool,
    ) -> Vectors:
        x = self.positions(x, positions, train)
        bias = self.relative(offsets(x.shape[1])) if self.config.positions == "relative" else None
        places = Places(rotary_waves(self.config, positions), bias)
        for layer in self.layers:
            x = layer(x, mask, train, places)
        return self.norm(x) if self.config.has_final_norm else x


class Decoder(nn.Module):
    config: ModelConfig
    fast: FastPaths = FastPaths()

    def setup(self) -> None:
        self.positions = PositionalEncoding(self.config)
        if self.config.positions == "relative":
            self.relative = RelativeBias(self.config, causal=True)
        layer = nn.remat(DecoderLayer, static_argnums=(5,)) if self.fast.remat else DecoderLayer
        self.layers = [layer(self.config, self.fast) for _ in range(self.config.decoder_layers)]
        if self.config.has_final_norm:
            self.norm = make_norm(self.config)

    def project(
        self, memory: Float[Array, "batch source embed"], positions: Int[Array, "batch source"]
    ) -> list[KeyValues]:
        """Each layer's keys and values for the encoder's output, which decoding computes once."""
        places = Places(rotary_waves(self.config, positions))
        return [layer.cross_attention.project(memory, places) for layer in self.layers]

    def __call__(
        self,
        x: Vectors,
        positions: Int[Array, "batch length"],
        sources: Sequence[KeyValues],
        self_mask: Bool[Array, "batch length keys"],
        cross_mask: Bool[Array, "batch length source"],
        train: bool,
        pasts: Sequence[Past | None] | None = None,
    ) -> tuple[Vectors, list[Past | None]]:
        x = self.positions(x, positions, train)
        pasts = list(pasts or [None] * len(self.layers))
        apart = (pasts[0].offsets if pasts[0] else offsets)(x.shape[1])
        bias = self.relative(apart) if self.config.positions == "relative" else None
        places = Places(rotary_waves(self.config, positions), bias)
        for i, layer in enumerate(self.layers):
            x, pasts[i] = layer(x, sources[i], self_mask, cross_mask, train, places, pasts[i])
        return (self.norm(x) if self.config.has_final_norm else x), pasts

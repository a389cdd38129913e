"""The encoder and the decoder: positions, a stack of layers and a final norm."""

from collections.abc import Sequence

import flax.linen as nn
from jaxtyping import Array, Bool, Float, Int

from flax_transformer.config import ModelConfig
from flax_transformer.model.attention import KeyValues
from flax_transformer.model.embeddings import PositionalEncoding
from flax_transformer.model.layers import DecoderLayer, EncoderLayer, Vectors
from flax_transformer.model.norm import make_norm
from flax_transformer.model.positions import RelativeBias, offsets, rotary_table


class Encoder(nn.Module):
    config: ModelConfig

    def setup(self) -> None:
        self.positions = PositionalEncoding(self.config)
        if self.config.positions == "relative":
            self.relative = RelativeBias(self.config, causal=False)
        self.layers = [EncoderLayer(self.config) for _ in range(self.config.num_layers)]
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
        rotary = rotary_table(self.config, positions)
        for layer in self.layers:
            x = layer(x, mask, train, rotary, bias)
        return self.norm(x) if self.config.has_final_norm else x


class Decoder(nn.Module):
    config: ModelConfig

    def setup(self) -> None:
        self.positions = PositionalEncoding(self.config)
        if self.config.positions == "relative":
            self.relative = RelativeBias(self.config, causal=True)
        self.layers = [DecoderLayer(self.config) for _ in range(self.config.decoder_layers)]
        if self.config.has_final_norm:
            self.norm = make_norm(self.config)

    def project(
        self, memory: Float[Array, "batch source embed"], positions: Int[Array, "batch source"]
    ) -> list[KeyValues]:
        """Each layer's keys and values for the encoder's output."""
        rotary = rotary_table(self.config, positions)
        return [layer.cross_attention.project(memory, rotary) for layer in self.layers]

    def __call__(
        self,
        x: Vectors,
        positions: Int[Array, "batch length"],
        sources: Sequence[KeyValues],
        self_mask: Bool[Array, "batch length keys"],
        cross_mask: Bool[Array, "batch length source"],
        train: bool,
    ) -> Vectors:
        x = self.positions(x, positions, train)
        bias = self.relative(offsets(x.shape[1])) if self.config.positions == "relative" else None
        rotary = rotary_table(self.config, positions)
        for layer, source in zip(self.layers, sources, strict=True):
            x = layer(x, source, self_mask, cross_mask, train, rotary, bias)
        return self.norm(x) if self.config.has_final_norm else x

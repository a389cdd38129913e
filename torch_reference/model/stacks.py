"""The encoder and the decoder: positions, a stack of layers and a final norm."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..config import ModelConfig
from .attention import KeyValues
from .embeddings import PositionalEncoding
from .layers import DecoderLayer, EncoderLayer, Vectors
from .norm import make_norm
from .positions import RelativeBias, offsets, rotary_table


class Encoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.positions = PositionalEncoding(config)
        if config.positions == "relative":
            self.relative = RelativeBias(config, causal=False)
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.num_layers))
        if config.has_final_norm:
            self.norm = make_norm(config)

    def forward(
        self,
        x: Vectors,
        positions: Tensor,  # [batch, length]
        mask: Tensor,  # [batch, length, length]
    ) -> Vectors:
        x = self.positions(x, positions)
        distances = offsets(x.shape[1], x.device)
        bias = self.relative(distances) if self.config.positions == "relative" else None
        rotary = rotary_table(self.config, positions)
        for layer in self.layers:
            x = layer(x, mask, rotary, bias)
        return self.norm(x) if self.config.has_final_norm else x


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.positions = PositionalEncoding(config)
        if config.positions == "relative":
            self.relative = RelativeBias(config, causal=True)
        self.layers: Any = nn.ModuleList(DecoderLayer(config) for _ in range(config.decoder_layers))
        if config.has_final_norm:
            self.norm = make_norm(config)

    def project(self, memory: Vectors, positions: Tensor) -> list[KeyValues]:
        """Each layer's keys and values for the encoder's output."""
        rotary = rotary_table(self.config, positions)
        return [layer.cross_attention.project(memory, rotary) for layer in self.layers]

    def forward(
        self,
        x: Vectors,
        positions: Tensor,  # [batch, length]
        sources: Sequence[KeyValues],
        self_mask: Tensor,  # [batch, length, length]
        cross_mask: Tensor,  # [batch, length, source]
    ) -> Vectors:
        x = self.positions(x, positions)
        distances = offsets(x.shape[1], x.device)
        bias = self.relative(distances) if self.config.positions == "relative" else None
        rotary = rotary_table(self.config, positions)
        for layer, source in zip(self.layers, sources, strict=True):
            x = layer(x, source, self_mask, cross_mask, rotary, bias)
        return self.norm(x) if self.config.has_final_norm else x

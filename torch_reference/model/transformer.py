"""The whole model: token ids in, logits out."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..config import BANNED_LOGIT, ModelConfig, SearchConfig, split_settings
from .embeddings import make_table
from .masks import causal_mask, padding_mask, sentence_positions
from .norm import at_least_float32
from .stacks import Decoder, Encoder

Source = Tensor  # ids [batch, source]
Target = Tensor  # ids [batch, target]


class Transformer(nn.Module):
    """An encoder-decoder. It carries the settings of its `search`, which only decoding reads."""

    def __init__(self, config: ModelConfig, search: SearchConfig | None = None) -> None:
        super().__init__()
        self.config = config
        self.search = search or SearchConfig()
        self.tgt_embedding = make_table(config.tgt_vocab_size, config)
        self.src_embedding = make_table(config.src_vocab_size, config)
        self.output_embedding = make_table(config.tgt_vocab_size, config)
        if config.tie_embeddings:
            self.tie_weights()
        elif config.share_inputs and config.src_vocab_size == config.tgt_vocab_size:
            self.src_embedding = self.tgt_embedding
        bias = torch.zeros(config.tgt_vocab_size)
        self.output_bias = nn.Parameter(bias) if config.output_bias else None
        self.encoder = Encoder(config)
        self.decoder = Decoder(config)

    def tie_weights(self) -> None:
        """Use the target's table for the output, and for the source if its vocabulary is equal."""
        self.config = replace(self.config, tie_embeddings=True)
        self.output_embedding = self.tgt_embedding
        if self.config.src_vocab_size == self.config.tgt_vocab_size:
            self.src_embedding = self.tgt_embedding

    def forward(self, src: Source, tgt: Target) -> Tensor:  # [batch, target, vocab]
        """Logits for the token after each of `tgt`."""
        return self.logits(self.features(src, tgt))

    def features(self, src: Source, tgt: Target) -> Tensor:  # [batch, target, embed]
        """The decoder's output."""
        real_tgt = self.real_tokens(tgt)
        real_tgt[:, 0] = True  # the start token is never padding, although Marian gives it that id
        return self.decode(self.encode(src), self.real_tokens(src), tgt, real_tgt)

    def encode(self, src: Source) -> Tensor:  # [batch, source, embed]
        real = self.real_tokens(src)
        x = self.src_embedding(src)
        return self.encoder(x, sentence_positions(real), padding_mask(real, real))

    def decode(self, memory: Tensor, real_src: Tensor, tgt: Target, real_tgt: Tensor) -> Tensor:
        return self.decoder(
            self.tgt_embedding(tgt),
            sentence_positions(real_tgt),
            self.decoder.project(memory, sentence_positions(real_src)),
            padding_mask(real_tgt, real_tgt) & causal_mask(tgt.shape[1], tgt.device),
            padding_mask(real_tgt, real_src),
        )

    def logits(self, x: Tensor) -> Tensor:  # [..., embed] → [..., vocab]
        logits = at_least_float32(x @ self.output_embedding.weight.T)
        logits = logits if self.output_bias is None else logits + self.output_bias
        ids = torch.arange(self.config.tgt_vocab_size, device=x.device)
        return logits.where(ids < self.config.num_outputs, BANNED_LOGIT)

    def real_tokens(self, ids: Tensor) -> Tensor:  # [batch, length]
        """False at padding."""
        if self.config.positions == "learned" and ids.shape[1] > self.config.max_length:
            raise ValueError(
                f"rows of {ids.shape[1]} tokens are longer than the {self.config.max_length} "
                "learned positions; shorten them or raise max_length"
            )
        return ids != self.config.pad_id


def create_model(
    src_vocab_size: int,
    tgt_vocab_size: int,
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype = torch.float32,
    **settings: Any,
) -> Transformer:
    """A Transformer as a PyTorch module. docs/model.md lists the `settings`."""
    sizes = {"src_vocab_size": src_vocab_size, "tgt_vocab_size": tgt_vocab_size}
    return Transformer(*split_settings(sizes | settings)).to(device=device, dtype=dtype)

"""The PyTorch twin's own layers, run the fast way: on packed rows, and with a cache in decoding."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from flax_transformer.parity.speed.workload import Ids
from torch_reference.model import Transformer
from torch_reference.model.attention import KeyValues, MultiHeadAttention
from torch_reference.model.dropout import Dropout
from torch_reference.model.embeddings import FIXED_POSITIONS, sinusoids
from torch_reference.model.norm import LayerNorm, RMSNorm
from torch_reference.model.positions import offsets
from torch_reference.training.batches import pad

HIDDEN = -1e9  # added to a hidden key's score; it is finite, since padding may see no key at all


class TunedModel:
    """It takes over `twin`, and swaps faster forms into it. No row may be longer than `length`."""

    def __init__(self, twin: Transformer, length: int, device: str) -> None:
        self.config, self.device, self.fused_attention = twin.config, device, False
        for parent in list(twin.modules()):
            for name, module in parent.named_children():
                parent.add_module(name, _faster(module))
            if isinstance(parent, MultiHeadAttention):
                parent.attend = partial(self._attend, parent.dropout)  # type: ignore[method-assign]
        self.twin: Any = twin.to(device)
        self.angles = sinusoids(length, self.config.head_width).to(device, torch.float32)
        stacks: Any = twin.encoder, twin.decoder
        if make_table := FIXED_POSITIONS.get(self.config.positions):
            # The table is computed once, and then looked up as a learned one is.
            table = make_table(length, self.config.embed_dim).to(device, torch.float32)
            for stack in stacks:
                stack.positions.config = replace(self.config, positions="learned")
                stack.positions.table = partial(functional.embedding, weight=table)

    def loss(self, batch: Iterable[Tensor], real: Tensor, smoothing: float) -> Tensor:
        """The mean over the target tokens, whose places in the flattened labels are `real`."""
        src, tgt, labels, src_segments, tgt_segments = batch
        self_mask = _mask(tgt_segments, tgt_segments) + self._bias(self.twin.decoder, tgt.shape[1])
        masks = self_mask, _mask(tgt_segments, src_segments)
        x = self._decode(tgt, _positions(tgt_segments), self._encode(src, src_segments), masks)
        x, labels = x.flatten(0, 1).index_select(0, real), labels.flatten()[real]
        table, bias = self._output_weights()
        loss = functional.cross_entropy(functional.linear(x, table, bias), labels)
        # Smoothing adds ε·(the label's logit − the mean logit), which takes no pass over all.
        lead = (x * (functional.embedding(labels, table) - table.mean(0))).sum(1)
        if bias is not None:
            lead = lead + bias[labels] - bias.mean()
        return loss + smoothing * lead.mean()

    @torch.inference_mode()
    def greedy(self, sentences: list[Ids], search: Any) -> list[Ids]:
        """Rows that have ended leave the batch, once they are a quarter of it."""
        config, limit = self.config, search.greedy_limit(self.config)
        src = pad(sentences, config.pad_id, self.device)
        banned, segments = src.new_tensor(search.banned_ids(config)), (src != config.pad_id).int()
        sources = [KeyValues(*map(Tensor.contiguous, it)) for it in self._encode(src, segments)]
        cross_mask = _mask(torch.ones_like(segments[:, :1]), segments)
        bias = self._bias(self.twin.decoder, limit)
        shape = config.decoder_layers, 2, len(src), config.num_heads, limit, config.head_width
        cache, written = bias.new_empty(shape), src.new_full((len(src), limit), config.eos_id)
        rows = torch.arange(len(src), device=self.device)
        last, ended = torch.full_like(rows, config.start_id), torch.zeros_like(rows).bool()
        for at in range(limit):
            masks, past = (bias[..., at : at + 1, : at + 1], cross_mask), cache[..., : at + 1, :]
            x = self._decode(last[:, None], rows.new_full((1, 1), at), sources, masks, past)
            logits = functional.linear(x[:, 0], *self._output_weights())
            last = logits.index_fill_(1, banned, -math.inf).max(1).indices
            if at == 0 and search.forced_first_id is not None:
                last.fill_(search.forced_first_id)
            written[rows, at] = last
            ended |= last == config.eos_id
            if 4 * int(ended.sum()) >= len(rows):
                going = (~ended).nonzero()[:, 0]
                if not len(going):
                    break
                rows, last, ended = rows[going], last[going], ended[going]
                sources = [KeyValues(keys[going], values[going]) for keys, values in sources]
                past[:, :, : len(going)] = past[:, :, going]
                cache, cross_mask = cache[:, :, : len(going)], cross_mask[going]
        return [_up_to(row, config.eos_id) for row in written.tolist()]

    def _encode(self, src: Tensor, segments: Tensor) -> list[KeyValues]:
        """The keys and values that each layer of the decoder attends to."""
        encoder, positions = self.twin.encoder, _positions(segments)
        mask = _mask(segments, segments) + self._bias(encoder, src.shape[1])
        rotary = self.angles[positions] if self.config.positions == "rotary" else None
        x = encoder.positions(self.twin.src_embedding(src), positions)
        for layer in encoder.layers:
            x = layer(x, mask, rotary, None)
        x = encoder.norm(x) if self.config.has_final_norm else x
        return [layer.cross_attention.project(x, rotary) for layer in self.twin.decoder.layers]

    def _decode(
        self, tgt: Tensor, positions: Tensor, sources: list, masks: tuple, past: Any = None
    ) -> Tensor:
        decoder = self.twin.decoder
        rotary = self.angles[positions] if self.config.positions == "rotary" else None
        x = decoder.positions(self.twin.tgt_embedding(tgt), positions)
        for number, layer in enumerate(decoder.layers):
            # The mask holds the relative bias, so that argument is free to carry the cache.
            x = layer(x, sources[number], *masks, rotary, None if past is None else past[number])
        return decoder.norm(x) if self.config.has_final_norm else x

    def _attend(
        self, dropout: Any, queries: Tensor, context: Any, mask: Tensor, past: Tensor | None
    ) -> Tensor:
        """`mask` is added to the scores. `past` holds keys and values, and a last slot to fill."""
        if past is not None:
            past[..., -1:, :] = torch.stack(context)
        keys, values = context if past is None else past
        if self.fused_attention:
            rate = dropout.p if dropout.training else 0.0
            return functional.scaled_dot_product_attention(queries, keys, values, mask, rate)
        scores = mask.add(queries @ keys.mT, alpha=self.config.head_width**-0.5)
        return dropout(scores.softmax(-1)) @ values

    def _bias(self, stack: Any, length: int) -> Tensor:  # [1, heads or 1, length, length]
        """What a stack adds to its scores of self-attention, whatever the sentences."""
        with torch.device(self.device):  # a copy from the host would make it wait for a GPU
            distances, bias = offsets(length), torch.zeros(1, 1, length, length)
            if self.config.positions == "relative":
                bias = bias + stack.relative(distances).contiguous()
        return bias.masked_fill(distances > 0, HIDDEN) if stack is self.twin.decoder else bias

    def _output_weights(self) -> tuple[Tensor, Tensor | None]:
        count, bias = self.config.num_outputs, self.twin.output_bias
        return self.twin.output_embedding.weight[:count], None if bias is None else bias[:count]


class QuickDropout(nn.Dropout):
    """On a CPU, PyTorch's dropout draws its mask slowly. Here one 64-bit draw serves 4 values."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0 or x.is_cuda:
            return super().forward(x)
        draws = torch.empty(math.ceil(x.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
        values = draws.view(torch.int16)[: x.numel()].view(x.shape).float()
        return x * values.ge_((self.p - 0.5) * 2**16).div_(1 - self.p)


def _faster(module: nn.Module) -> nn.Module:
    """A faster form of a module that the twin writes out, with the same parameters."""
    if isinstance(module, Dropout):
        return QuickDropout(module.rate)
    if not isinstance(module, LayerNorm | RMSNorm):
        return module
    kind = nn.RMSNorm if isinstance(module, RMSNorm) else nn.LayerNorm
    norm = kind(len(module.weight), module.eps)
    norm.load_state_dict(module.state_dict())
    return norm


def _mask(queries: Tensor, keys: Tensor) -> Tensor:  # [batch, 1, queries, keys]
    """From the tokens' segments: a token sees only its own sentence."""
    return torch.where(queries[:, None, :, None] == keys[:, None, None, :], 0.0, HIDDEN)


def _positions(segments: Tensor) -> Tensor:
    """Each token's position in its own sentence, and 0 for padding."""
    index = torch.arange(segments.shape[1], device=segments.device)
    begins = (segments != segments.roll(1, 1)) | (segments == 0)
    return index - torch.where(begins, index, 0).cummax(1).values


def _up_to(ids: Ids, end: int) -> Ids:
    return ids[: ids.index(end) + 1] if end in ids else ids

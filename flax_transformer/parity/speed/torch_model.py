"""The PyTorch twin's weights, run the fast way: on packed rows, and with a cache in decoding."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from flax_transformer.config import SearchConfig
from flax_transformer.parity.speed.workload import Ids
from torch_reference.model import Transformer
from torch_reference.model.attention import KeyValues
from torch_reference.model.dropout import Dropout
from torch_reference.model.embeddings import FIXED_POSITIONS, sinusoids
from torch_reference.model.norm import LayerNorm, RMSNorm
from torch_reference.model.positions import offsets, rotate
from torch_reference.training.batches import pad

HIDDEN = -1e9  # added to a hidden key's score; it is finite, since padding may see no key at all


class TunedModel(nn.Module):
    """It takes over `twin`. No row may be longer than `length`."""

    def __init__(self, twin: Transformer, length: int) -> None:
        super().__init__()
        self.twin, self.config = twin, twin.config
        self.fused_attention = False
        for parent in list(twin.modules()):
            for name, module in parent.named_children():
                parent.add_module(name, _faster(module))
        fixed = FIXED_POSITIONS.get(self.config.positions, sinusoids)
        self.sinusoids = nn.Buffer(fixed(length, self.config.embed_dim).float())
        self.angles = nn.Buffer(sinusoids(length, self.config.head_width).float())

    def loss(self, batch: Iterable[Tensor], real: Tensor, smoothing: float) -> Tensor:
        """The mean over the target tokens, whose places in the flattened labels are `real`."""
        src, tgt, labels, src_segments, tgt_segments = batch
        decoder = self.twin.decoder
        sources = self._encode(src, src_segments)
        positions = _positions(tgt_segments)
        self_mask = _mask(tgt_segments, tgt_segments) + self._bias(decoder, tgt.shape[1])
        cross_mask = _mask(tgt_segments, src_segments)
        x, rotary = self._embed(decoder, self.twin.tgt_embedding(tgt), positions)
        for layer, source in zip(decoder.layers, sources, strict=True):
            x = self.layer(layer, x, self_mask, rotary, source, cross_mask)
        x = self._finish(decoder, x.flatten(0, 1).index_select(0, real))
        return self.cross_entropy(x, labels.flatten()[real], smoothing)

    def cross_entropy(self, x: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        """Smoothing adds ε·(the label's logit − the mean logit), which takes no pass over all."""
        table, bias = self._output_weights()
        loss = nn.functional.cross_entropy(nn.functional.linear(x, table, bias), labels)
        lead = (x * (nn.functional.embedding(labels, table) - table.mean(0))).sum(1)
        if bias is not None:
            lead = lead + bias[labels] - bias.mean()
        return loss + smoothing * lead.mean()

    @torch.inference_mode()
    def greedy(self, sentences: list[Ids], search: SearchConfig) -> list[Ids]:
        """Rows that have ended leave the batch, once they are a quarter of it."""
        config, decoder, device = self.config, self.twin.decoder, self.sinusoids.device
        limit = search.greedy_limit(config)  # type: ignore[arg-type]
        banned = torch.tensor(search.banned_ids(config), dtype=torch.long, device=device)  # type: ignore[arg-type]
        src = pad(sentences, config.pad_id, device)
        segments = (src != config.pad_id).int()
        sources = [KeyValues(*map(Tensor.contiguous, it)) for it in self._encode(src, segments)]
        cross_mask = _mask(torch.ones_like(segments[:, :1]), segments)
        bias = self._bias(decoder, limit)
        shape = len(decoder.layers), 2, len(src), config.num_heads, limit, config.head_width
        cache = self.sinusoids.new_empty(shape)
        written = src.new_full((len(src), limit), config.eos_id)
        rows = torch.arange(len(src), device=device)
        last = torch.full_like(rows, config.start_id)
        ended = torch.zeros_like(rows, dtype=torch.bool)
        for at in range(limit):
            vectors = self.twin.tgt_embedding(last[:, None])
            x, rotary = self._embed(decoder, vectors, rows.new_full((1, 1), at))
            self_mask = bias[..., at : at + 1, : at + 1]
            for layer, source, past in zip(decoder.layers, sources, cache, strict=True):
                x = self.layer(layer, x, self_mask, rotary, source, cross_mask, past, at)
            logits = nn.functional.linear(self._finish(decoder, x[:, 0]), *self._output_weights())
            last = logits.index_fill_(1, banned, -math.inf).max(1).indices
            if at == 0 and search.forced_first_id is not None:
                last.fill_(search.forced_first_id)
            written[rows, at] = last
            ended |= last == config.eos_id
            if 4 * int(ended.sum()) >= len(rows):
                going = (~ended).nonzero()[:, 0]
                if not len(going):
                    break
                rows, last, ended, cross_mask = (
                    it[going] for it in (rows, last, ended, cross_mask)
                )
                sources = [KeyValues(keys[going], values[going]) for keys, values in sources]
                cache[:, :, : len(going), :, : at + 1] = cache[:, :, going, :, : at + 1]
                cache = cache[:, :, : len(going)]
        return [_up_to(row, config.eos_id) for row in written.tolist()]

    def layer(
        self,
        layer: Any,
        x: Tensor,
        self_mask: Tensor,
        rotary: Tensor | None,
        source: KeyValues | None = None,
        cross_mask: Tensor | None = None,
        past: Tensor | None = None,  # [2, batch, heads, slots, head_dim], filled before slot `at`
        at: int = 0,
    ) -> Tensor:
        """A layer of the encoder, or of the decoder if there is a `source`."""
        y = layer.self_residual.branch(x)
        context = layer.self_attention.project(y, rotary)
        if past is not None:
            past[:, :, :, at : at + 1] = torch.stack(context)
            context = KeyValues(*past[:, :, :, : at + 1])
        y = self._attend(layer.self_attention, y, context, self_mask, rotary)
        x = layer.self_residual(x, y)
        if source is not None:
            y = layer.cross_residual.branch(x)
            y = self._attend(layer.cross_attention, y, source, cross_mask, rotary)
            x = layer.cross_residual(x, y)
        return layer.feed_residual(x, layer.feed_forward(layer.feed_residual.branch(x)))

    def _attend(self, module: Any, x: Tensor, context: KeyValues, mask: Any, rotary: Any) -> Tensor:
        queries = module.split_heads(module.query(x))
        queries = rotate(module.query_norm(queries) if module.qk_norm else queries, rotary)
        if self.fused_attention:
            rate = self.config.inner_rate if self.training else 0.0
            heads = nn.functional.scaled_dot_product_attention(queries, *context, mask, rate)
        else:
            scores = mask.add(queries @ context.keys.mT, alpha=self.config.head_width**-0.5)
            heads = module.dropout(scores.softmax(-1)) @ context.values
        return module.output(heads.transpose(1, 2).flatten(2))

    def _encode(self, src: Tensor, segments: Tensor) -> list[KeyValues]:
        """The keys and values that each layer of the decoder attends to."""
        encoder = self.twin.encoder
        mask = _mask(segments, segments) + self._bias(encoder, src.shape[1])
        x, rotary = self._embed(encoder, self.twin.src_embedding(src), _positions(segments))
        for layer in encoder.layers:
            x = self.layer(layer, x, mask, rotary)
        x = self._finish(encoder, x)
        return [layer.cross_attention.project(x, rotary) for layer in self.twin.decoder.layers]

    def _embed(self, stack: Any, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor | None]:
        """The stack's input, and the angles of rotary positions."""
        config, encoding = self.config, stack.positions
        if config.scale_embeddings:
            x = x * math.sqrt(config.embed_dim)
        if config.positions == "learned":
            x = x + encoding.table(positions)
        elif config.positions in FIXED_POSITIONS:
            x = x + self.sinusoids[positions]
        x = encoding.dropout(encoding.norm(x) if config.embed_norm else x)
        return x, self.angles[positions] if config.positions == "rotary" else None

    def _bias(self, stack: Any, length: int) -> Tensor:  # [1, heads or 1, length, length]
        """What a stack adds to its scores of self-attention, whatever the sentences."""
        with self.sinusoids.device:  # a copy from the host would make it wait for a GPU
            distances = offsets(length)
            bias = torch.zeros(1, 1, length, length)
            if self.config.positions == "relative":
                bias = bias + stack.relative(distances).contiguous()
        return bias.masked_fill(distances > 0, HIDDEN) if stack is self.twin.decoder else bias

    def _finish(self, stack: Any, x: Tensor) -> Tensor:
        return stack.norm(x) if self.config.has_final_norm else x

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

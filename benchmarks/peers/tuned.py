"""PyTorch as an expert would write it: `nn.Transformer`, on batches of like length."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_reference.config import ModelConfig
from torch_reference.model.embeddings import make_table, sinusoids
from torch_reference.training.batches import Batch

Pair = Sequence[Sequence[int]]

SORTED_TOGETHER = 100_000  # pairs


class TunedModel(nn.Module):
    """Our default architecture: pre-norm, one table, and dropout outside the sublayers only."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = make_table(config.tgt_vocab_size, config)
        self.dropout = nn.Dropout(config.dropout)
        self.positions = nn.Buffer(
            sinusoids(config.max_length, config.embed_dim).float(), persistent=False
        )
        self.stacks = nn.Transformer(
            config.embed_dim,
            config.num_heads,
            config.num_layers,
            config.decoder_layers,
            config.hidden_dim,
            dropout=0.0,
            batch_first=True,
            norm_first=True,
        )
        self.layers = [*self.stacks.encoder.layers, *self.stacks.decoder.layers]
        for name, module in self.stacks.named_modules():
            if isinstance(module, nn.Dropout) and name[-1].isdigit():  # on a residual branch
                module.p = config.dropout
        self.loss = _mean_loss

    def compile_layers(self) -> None:
        """Each kind of layer compiles once, for all lengths: far sooner than the whole model."""
        from torch.fx.experimental import _config

        _config.use_duck_shape = False  # or lengths that happen to be equal are taken to stay so
        for layer in self.layers:  # `layer.compile()` would silently skip torch.nn's own code
            layer.forward = torch.compile(layer.forward, dynamic=True)
        self.loss = torch.compile(_mean_loss, dynamic=True)

    def features(self, src: Tensor, tgt: Tensor) -> Tensor:
        padding = src == self.config.pad_id
        causal = nn.Transformer.generate_square_subsequent_mask(tgt.shape[1], tgt.device)
        return self.stacks(
            self._embed(src),
            self._embed(tgt),
            tgt_mask=causal,
            tgt_is_causal=True,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )

    def forward(self, batch: Batch, smoothing: float) -> Tensor:
        x, labels = self.features(batch.src, batch.tgt).flatten(0, 1), batch.labels.flatten()
        if x.device.type == "cpu":  # no logits for padding; a GPU would have to wait for the count
            x, labels = (each[labels != self.config.pad_id] for each in (x, labels))
        table = self.embedding.weight[: self.config.num_outputs]
        return self.loss(x, table, labels, self.config.pad_id, smoothing)

    def _embed(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids) * math.sqrt(self.config.embed_dim)
        return self.dropout(x + self.positions[: ids.shape[1]])

    def flax_tensors(self) -> dict[str, np.ndarray]:
        """The weights under the Flax model's names, so that one search scores both."""
        tensors: dict[str, Any] = {"tgt_embedding.embedding": self.embedding.weight}

        def add(name: str, weight: Tensor, bias: Tensor) -> None:
            tensors[f"{name}.{'kernel' if weight.ndim == 2 else 'scale'}"] = weight.t()
            tensors[f"{name}.bias"] = bias

        for side in ("encoder", "decoder"):
            stack = getattr(self.stacks, side)
            add(f"{side}.norm", *stack.norm.parameters())
            for i, layer in enumerate(stack.layers):
                at, kinds = f"{side}.layers_{i}", {"self": layer.self_attn}
                if side == "decoder":
                    kinds["cross"] = layer.multihead_attn
                for kind, each in kinds.items():
                    parts = each.in_proj_weight.chunk(3), each.in_proj_bias.chunk(3)
                    for part, weight, bias in zip(("query", "key", "value"), *parts, strict=True):
                        add(f"{at}.{kind}_attention.{part}", weight, bias)
                    add(f"{at}.{kind}_attention.output", *each.out_proj.parameters())
                for number, kind in enumerate([*kinds, "feed"], 1):
                    add(f"{at}.{kind}_residual.norm", *getattr(layer, f"norm{number}").parameters())
                add(f"{at}.feed_forward.expand", *layer.linear1.parameters())
                add(f"{at}.feed_forward.contract", *layer.linear2.parameters())
        return {name: each.detach().cpu().numpy().copy() for name, each in tensors.items()}


def like_length_batches(pairs: Sequence[Pair], slots: int, seed: int) -> Iterator[list[Pair]]:
    """One epoch, in batches of at most `slots` source and target slots once padded."""
    rng = np.random.default_rng(seed)
    shuffled = [pairs[i] for i in rng.permutation(len(pairs))]
    for start in range(0, len(pairs), SORTED_TOGETHER):
        batches: list[list[Pair]] = [[]]
        source = target = 0
        for pair in sorted(shuffled[start : start + SORTED_TOGETHER], key=_snaking):
            source, target = max(source, len(pair[0])), max(target, len(pair[1]))
            if batches[-1] and (len(batches[-1]) + 1) * (source + target) > slots:
                batches.append([])
                source, target = map(len, pair)
            batches[-1].append(pair)
        yield from (batches[i] for i in rng.permutation(len(batches)))


def _snaking(pair: Pair) -> tuple[int, int]:
    """By bands of source length, then up one band's targets and down the next's."""
    band = int(math.log(len(pair[0]), 1.1))
    return band, len(pair[1]) * (-1) ** band


def _mean_loss(x: Tensor, table: Tensor, labels: Tensor, pad_id: int, smoothing: float) -> Tensor:
    logits = x @ table.T
    return nn.functional.cross_entropy(
        logits, labels, ignore_index=pad_id, label_smoothing=smoothing
    )

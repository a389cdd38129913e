"""Tiny PyTorch models. Each has a port of the same name in ports.py."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTH, HIDDEN, HEADS, VOCAB = 8, 12, 2, 11


class Gated(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH, 1e-5)
        self.gate, self.up = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        return x + 0.5 * self.down(functional.silu(self.gate(h)) * self.up(h))


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x: Tensor, memory: Tensor, keep: Tensor) -> Tensor:
        parts = self.query(x), self.key(memory), self.value(memory)
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        heads = functional.scaled_dot_product_attention(q, k, v, keep[:, None, None])
        return self.out(heads.transpose(1, 2).flatten(2))


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = Attention()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.inner, self.outer = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        x = self.norm1(x + self.attention(x, x, keep))
        x = self.norm2(x + self.outer(functional.gelu(self.inner(x))))
        return x, (x * keep[..., None]).sum(1) / keep.sum(1, keepdim=True)


class Language(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(8, WIDTH)
        self.norm, self.last = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) * math.sqrt(WIDTH) + self.positions(torch.arange(ids.shape[1]) + 2)
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return self.last(x) @ self.tokens.weight.T


class Rotary(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.out = nn.Linear(WIDTH, 16, False), nn.Linear(16, WIDTH, False)
        self.key, self.value = nn.Linear(WIDTH, 8, False), nn.Linear(WIDTH, 8, False)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.query(x), self.key(x), self.value(x)
        q, k, v = (part.unflatten(-1, (-1, 4)).transpose(1, 2) for part in parts)
        angles = (torch.arange(x.shape[1])[:, None] * 100 ** -torch.arange(0, 1, 0.5)).repeat(1, 2)
        q, k = (
            y * angles.cos() + torch.cat([-y[..., 2:], y[..., :2]], -1) * angles.sin()
            for y in (q, k)
        )
        scores = 30 * torch.tanh(q @ k.repeat_interleave(2, 1).mT / 2 / 30)
        past = torch.ones(scores.shape[-2:], dtype=torch.bool).tril().triu(-2)
        heads = scores.masked_fill(~past, -math.inf).softmax(-1) @ v.repeat_interleave(2, 1)
        return self.out(heads.transpose(1, 2).flatten(2))


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3, 2, 1), nn.Conv2d(4, 4, 3, padding=1)
        self.norm1, self.norm2 = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.head = nn.Linear(4, 5)

    def forward(self, images: Tensor) -> Tensor:
        x = functional.relu6(self.norm1(self.first(images)))
        x = functional.leaky_relu(x + self.norm2(self.second(x)), 0.2)
        return self.head(functional.max_pool2d(x, 2).mean((2, 3)))


class Modulated(nn.Module):
    """As in a diffusion Transformer, the gate and the last layer start at zero."""

    def __init__(self) -> None:
        super().__init__()
        self.modulation, self.last = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 3)
        self.inner, self.outer = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        for tensor in (*self.modulation.parameters(), *self.last.parameters()):
            nn.init.zeros_(tensor)

    def forward(self, x: Tensor, memory: Tensor) -> Tensor:
        shift, scale, gate = self.modulation(functional.silu(memory)).chunk(3, -1)
        h = functional.layer_norm(x, [WIDTH], eps=1e-6) * (1 + scale) + shift
        return self.last(x + gate * self.outer(functional.gelu(self.inner(h), approximate="tanh")))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rnn, self.head = nn.GRU(WIDTH, 6, batch_first=True), nn.Linear(6, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.rnn(x)[0][:, -1]).log_softmax(-1)


class Norms(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inner, self.norm = nn.Linear(WIDTH, HIDDEN), nn.LayerNorm(HIDDEN)
        self.groups, self.outer = nn.GroupNorm(3, HIDDEN), nn.Linear(HIDDEN, 4)

    def forward(self, x: Tensor) -> Tensor:
        h = functional.elu(self.norm(self.inner(x)))
        return functional.normalize(self.outer(self.groups(h.mT).mT), dim=-1)


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, 4)
        self.experts = nn.Parameter(0.3 * torch.randn(4, WIDTH, 6))

    def forward(self, x: Tensor) -> Tensor:
        logits, chosen = self.router(x).topk(2)
        shares = x.new_zeros(*x.shape[:-1], 4).scatter(-1, chosen, logits.softmax(-1))
        outputs = torch.einsum("btd,edh->bteh", x, self.experts).relu().square()
        return (shares[..., None] * outputs).sum(2).clamp(-5, 5)


class Mixer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.across, self.within = nn.Linear(5, 5), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.across(self.norm1(x).mT).tanh().mT
        x = x + self.within(self.norm2(x)).sigmoid()
        return self.head(x.mean(1) - x[:, 0])

"""Small PyTorch models, written in several styles, and inputs for them."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS, HIDDEN, VOCAB = 12, 2, 20, 11

_random = np.random.default_rng(0)
X = _random.standard_normal((3, 5, WIDTH), np.float32)
MEMORY = _random.standard_normal((3, 5, WIDTH), np.float32)
IDS = _random.integers(VOCAB, size=(3, 5))
IMAGES = _random.standard_normal((2, 3, 8, 8), np.float32)
PADDING = np.arange(5) >= np.array([[5], [3], [4]])


def prepared(module):
    """Random biases, scales and statistics, since zeros and ones would hide a wrong pairing."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            if name.endswith("running_var") or (tensor.ndim == 1 and name.endswith("weight")):
                tensor.uniform_(0.5, 1.5, generator=generator)
            elif tensor.requires_grad or name.endswith("running_mean"):
                tensor.normal_(0, 0.3, generator=generator)
    return module.eval()


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-5))


class GatedMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = RMSNorm()
        self.w1 = nn.Linear(WIDTH, HIDDEN)
        self.w3 = nn.Linear(WIDTH, HIDDEN)
        self.act = nn.GELU()
        self.drop = nn.Dropout(0.2)
        self.w2 = nn.Linear(HIDDEN, WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        h = self.norm(x)
        return self.mix(x + self.w2(self.drop(self.act(self.w1(h)) * self.w3(h))))


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
        )
        self.down = nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2)
        self.bn = nn.BatchNorm2d(6)
        self.pool = nn.MaxPool2d(2)
        self.head = nn.Linear(6 * 2 * 2, 5)

    def forward(self, x):
        x = self.pool(F.relu(self.bn(self.down(self.stem(x)))))
        return self.head(x.flatten(1))


class Branches(nn.Module):
    """Two branches of the same shapes, which only values can tell apart."""

    def __init__(self):
        super().__init__()
        self.left = nn.Sequential(
            nn.Conv1d(5, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Conv1d(4, 4, 1)
        )
        self.right = nn.Sequential(
            nn.Conv1d(5, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.Conv1d(4, 4, 1)
        )
        self.up = nn.ConvTranspose1d(8, 8, 4, stride=2, padding=1)

    def forward(self, x):
        return self.up(torch.cat([self.left(x), self.right(x)], dim=1))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(
            WIDTH, HEADS, HIDDEN, activation="gelu", batch_first=True
        )
        self.stack = nn.TransformerEncoder(layer, 2)

    def forward(self, x, padding):
        return self.stack(x, src_key_padding_mask=padding)


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, HEADS)

    def forward(self, x, memory):
        x, memory = x.transpose(0, 1), memory.transpose(0, 1)
        output, weights = self.attention(x, memory, memory)
        return output.transpose(0, 1), weights


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.inward = nn.ModuleList(
            [nn.Linear(WIDTH, 3 * WIDTH)] if fused else [nn.Linear(WIDTH, WIDTH) for _ in range(3)]
        )
        self.outward = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        parts = [layer(x) for layer in self.inward]
        parts = parts[0].chunk(3, -1) if len(parts) == 1 else parts
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        heads = scores.masked_fill(future, -math.inf).softmax(-1) @ v
        return self.outward(heads.transpose(1, 2).flatten(2))


class LanguageModel(nn.Module):
    """A bare position table, one norm used twice, a tied head and a dict for a result."""

    def __init__(self, fused=False):
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, WIDTH, padding_idx=int(IDS[0, 0]))
        self.positions = nn.Parameter(torch.zeros(1, 8, WIDTH))
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = Attention(fused)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        x = self.tokens(ids) + self.positions[:, : ids.shape[1]]
        x = self.norm(x + self.attention(self.norm(x)))
        return {"logits": self.head(x), "hidden": x}


class Patches(nn.Module):
    """The front of a vision Transformer, with a class token and a hand-written product."""

    def __init__(self):
        super().__init__()
        self.cut = nn.Conv2d(3, WIDTH, 4, stride=4)
        self.token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.norm = nn.RMSNorm(WIDTH, eps=1e-6)
        self.square = nn.Parameter(torch.zeros(WIDTH, WIDTH))
        self.offset = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, images):
        x = self.cut(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(len(x), -1, -1), x], dim=1)
        return self.norm(x) @ self.square.T + self.offset

"""Right ports of originals.py in Linen, NNX, Equinox and plain JAX, with the same tensor names."""

from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from benchmarks.ports.originals import HEADS, HIDDEN, VOCAB, WIDTH


class Gated(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        h = nn.RMSNorm(1e-5, name="norm")(x)
        gate = nn.Dense(HIDDEN, name="gate")(h)
        up = nn.Dense(HIDDEN, name="up")(h)
        return x + 0.5 * nn.Dense(WIDTH, name="down")(nn.silu(gate) * up)


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x: Array, memory: Array, keep: Array) -> Array:
        q = nn.Dense(WIDTH, name="query")(x).reshape(*x.shape[:2], HEADS, -1)
        k = nn.Dense(WIDTH, name="key")(memory).reshape(*memory.shape[:2], HEADS, -1)
        v = nn.Dense(WIDTH, name="value")(memory).reshape(*memory.shape[:2], HEADS, -1)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / jnp.sqrt(q.shape[-1])
        scores = jnp.where(keep[:, None, None, :], scores, -1e9)
        heads = jnp.einsum("bhqk,bkhd->bqhd", nn.softmax(scores, axis=-1), v)
        return nn.Dense(WIDTH, name="out")(heads.reshape(x.shape))


class Encoder(nn.Module):
    """It also hides the padded queries, so it differs from PyTorch at padded positions."""

    @nn.compact
    def __call__(self, x: Array, keep: Array) -> tuple[Array, Array]:
        h = Attention(name="attention")(x, x, keep) * keep[:, :, None]
        x = nn.LayerNorm(1e-5, name="norm1")(x + h)
        h = nn.gelu(nn.Dense(HIDDEN, name="inner")(x), approximate=False)
        x = nn.LayerNorm(1e-5, name="norm2")(x + nn.Dense(WIDTH, name="outer")(h))
        return x, (x * keep[:, :, None]).sum(axis=1) / keep.sum(axis=1, keepdims=True)


class Language(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(8, WIDTH, rngs=rngs)
        self.norm = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.last = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.qkv = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs)
        self.out = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, ids: Array) -> Array:
        x = self.tokens(ids) * WIDTH**0.5 + self.positions(jnp.arange(ids.shape[1]) + 2)
        parts = jnp.split(self.qkv(self.norm(x)), 3, axis=-1)
        q, k, v = (part.reshape(*ids.shape, HEADS, -1) for part in parts)
        heads = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.reshape(x.shape))
        return self.tokens.attend(self.last(x))


class Rotary(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        q = nn.Dense(16, use_bias=False, name="query")(x).reshape(*x.shape[:2], -1, 4)
        k = nn.Dense(8, use_bias=False, name="key")(x).reshape(*x.shape[:2], -1, 4)
        v = nn.Dense(8, use_bias=False, name="value")(x).reshape(*x.shape[:2], -1, 4)
        q = self.turn(q)
        k = jnp.repeat(self.turn(k), 2, axis=2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * 0.5
        scores = 30.0 * jnp.tanh(scores / 30.0)
        back = jnp.arange(x.shape[1])[:, None] - jnp.arange(x.shape[1])
        weights = nn.softmax(jnp.where((back >= 0) & (back < 3), scores, -1e9))
        heads = jnp.einsum("bhqk,bkhd->bqhd", weights, jnp.repeat(v, 2, axis=2))
        return nn.Dense(WIDTH, use_bias=False, name="out")(heads.reshape(*x.shape[:2], -1))

    def turn(self, x: Array) -> Array:
        angles = jnp.arange(x.shape[1])[:, None, None] * 100.0 ** -(jnp.arange(2) / 2)
        a, b = jnp.split(x, 2, axis=-1)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


class Residual(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(3, 4, (3, 3), 2, padding=((1, 1), (1, 1)), rngs=rngs)
        self.second = nnx.Conv(4, 4, (3, 3), padding=((1, 1), (1, 1)), rngs=rngs)
        self.norm1 = nnx.BatchNorm(4, epsilon=1e-5, use_running_average=True, rngs=rngs)
        self.norm2 = nnx.BatchNorm(4, epsilon=1e-5, use_running_average=True, rngs=rngs)
        self.head = nnx.Linear(4, 5, rngs=rngs)

    def __call__(self, images: Array) -> Array:
        x = jax.nn.relu6(self.norm1(self.first(images.transpose(0, 2, 3, 1))))
        x = jax.nn.leaky_relu(x + self.norm2(self.second(x)), 0.2)
        return self.head(nn.max_pool(x, (2, 2), (2, 2)).mean(axis=(1, 2)))


class Modulated(nn.Module):
    @nn.compact
    def __call__(self, x: Array, memory: Array) -> Array:
        signal = nn.Dense(3 * WIDTH, name="modulation")(nn.silu(memory))
        shift, scale, gate = jnp.split(signal, 3, axis=-1)
        h = jax.nn.standardize(x, axis=-1, epsilon=1e-6) * (1 + scale) + shift
        h = nn.gelu(nn.Dense(HIDDEN, name="inner")(h), approximate=True)
        return nn.Dense(3, name="last")(x + gate * nn.Dense(WIDTH, name="outer")(h))


def recurrent(p: dict[str, Array], x: Array) -> Array:
    h = jnp.zeros((len(x), 6))
    for t in range(x.shape[1]):
        xr, xz, xn = jnp.split(x[:, t] @ p["rnn.weight_ih_l0"].T + p["rnn.bias_ih_l0"], 3, axis=-1)
        hr, hz, hn = jnp.split(h @ p["rnn.weight_hh_l0"].T + p["rnn.bias_hh_l0"], 3, axis=-1)
        reset = jax.nn.sigmoid(xr + hr)
        update = jax.nn.sigmoid(xz + hz)
        h = (1 - update) * jnp.tanh(xn + reset * hn) + update * h
    return jax.nn.log_softmax(h @ p["head.weight"].T + p["head.bias"], axis=-1)


def norms(p: dict[str, Array], x: Array) -> Array:
    h = x @ p["inner.weight"].T + p["inner.bias"]
    h = (h - h.mean(axis=-1, keepdims=True)) / jnp.sqrt(h.var(axis=-1, keepdims=True) + 1e-5)
    h = jax.nn.elu(h * p["norm.weight"] + p["norm.bias"])
    g = h.reshape(*x.shape[:2], 3, -1)
    g = g - g.mean(axis=(1, 3), keepdims=True)
    g = g * jax.lax.rsqrt((g**2).mean(axis=(1, 3), keepdims=True) + 1e-5)
    h = g.reshape(h.shape) * p["groups.weight"] + p["groups.bias"]
    h = h @ p["outer.weight"].T + p["outer.bias"]
    return h / jnp.linalg.norm(h, axis=-1, keepdims=True)


def experts(p: dict[str, Array], x: Array) -> Array:
    logits, chosen = jax.lax.top_k(x @ p["router.weight"].T + p["router.bias"], 2)
    shares = (jax.nn.softmax(logits, axis=-1)[..., None] * jax.nn.one_hot(chosen, 4)).sum(axis=2)
    outputs = jax.nn.relu(jnp.einsum("btd,edh->bteh", x, p["experts"])) ** 2
    return jnp.clip((shares[..., None] * outputs).sum(axis=2), -5.0, 5.0)


class Mixer(eqx.Module):
    norm1: Any
    norm2: Any
    across: Any
    within: Any
    head: Any

    def __init__(self, key: Array) -> None:
        self.norm1 = eqx.nn.LayerNorm(WIDTH, eps=1e-5)
        self.norm2 = eqx.nn.LayerNorm(WIDTH, eps=1e-5)
        self.across = eqx.nn.Linear(5, 5, key=key)
        self.within = eqx.nn.Linear(WIDTH, WIDTH, key=key)
        self.head = eqx.nn.Linear(WIDTH, 3, key=key)

    def __call__(self, x: Array) -> Array:
        x = x + jnp.tanh(jax.vmap(self.across)(jax.vmap(self.norm1)(x).T)).T
        x = x + jax.nn.sigmoid(jax.vmap(self.within)(jax.vmap(self.norm2)(x)))
        return self.head(x.mean(axis=0) - x[0])

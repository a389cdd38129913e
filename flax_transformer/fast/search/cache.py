"""The KV cache: the keys and values that one decoding step hands to the next.

The rows of a batch start their sentences at different times, yet each step writes to the same
slots in all of them. So the slots form a ring, and a mask tells each beam which ones are its own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from flax_transformer.fast.model import FastTransformer
from flax_transformer.model.attention import KeyValues
from flax_transformer.model.masks import sentence_positions
from flax_transformer.model.weights import Params


class Cache(NamedTuple):
    sources: list[KeyValues]  # for each decoder layer's cross-attention
    source_mask: Bool[Array, "batch 1 source"]
    targets: list[KeyValues]  # for its self-attention
    next_slot: Int[Array, ""]

    @property
    def slots(self) -> int:
        return self.targets[0].keys.shape[2]

    def write(self, old: Array, new: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(old, new, self.next_slot, axis=2)

    def offsets(self, beams: int) -> Int[Array, "1 slots"]:
        """Each slot's position minus the next token's. Every step fills a slot for each beam."""
        steps_ago = self.next_slot // beams - jnp.arange(self.slots) // beams
        return -(steps_ago % (self.slots // beams))[None]


def start_cache(
    model: FastTransformer, params: Params, src: Array, segments: Array, slots: int
) -> Cache:
    """The source's keys and values, which a search computes once, and empty `slots` for targets."""
    bound, config = model.bind({"params": params}), model.config
    memory = bound.encode(src, segments, False)
    with nn.intercept_methods(model.fast.intercept):
        sources = bound.decoder.project(memory, sentence_positions(segments))
    zeros = jnp.zeros((len(src), config.num_heads, slots, config.head_width), model.dtype)
    targets = [KeyValues(zeros, zeros)] * config.decoder_layers
    return Cache(sources, segments[:, None] > 0, targets, jnp.int32(0))


def decode_step(
    model: FastTransformer,
    params: Params,
    tokens: Int[Array, "batch beams"],
    position: Int[Array, "batch"],
    visible: Bool[Array, "batch beams slots"],
    cache: Cache,
) -> tuple[Float[Array, "batch beams outputs"], Cache]:
    """Put `tokens` in the cache's next slots; each attends to the slots `visible` to it."""
    bound, beams = model.bind({"params": params}), tokens.shape[1]
    targets: list[KeyValues] = []

    def with_cache(method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
        match context.module.name, context.method_name:
            case "self_attention", "project":  # the layers call this in their order
                old = cache.targets[len(targets)]
                targets.append(jax.tree.map(cache.write, old, method(*args, **kwargs)))
                return targets[-1]
            case "relative", "__call__":
                return method(cache.offsets(beams))
        return method(*args, **kwargs)

    x = bound.tgt_embedding(tokens).astype(model.dtype)
    positions = jnp.broadcast_to(position[:, None], tokens.shape)
    with nn.intercept_methods(with_cache), nn.intercept_methods(model.fast.intercept):
        x = bound.decoder(x, positions, cache.sources, visible, cache.source_mask, False)
    logits = bound.logits(x)[..., : model.config.num_outputs]
    next_slot = (cache.next_slot + beams) % cache.slots
    return logits, cache._replace(targets=targets, next_slot=next_slot)

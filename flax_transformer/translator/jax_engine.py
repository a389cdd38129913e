"""Our own engine: the Flax model with its weights, searched by `fast.search`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from flax_transformer import runs
from flax_transformer.config import ModelConfig, SearchConfig
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.decoding.hypothesis import Hypothesis
from flax_transformer.decoding.likelihood import log_probabilities
from flax_transformer.devices.cuda import start_devices
from flax_transformer.devices.memory import explaining_memory
from flax_transformer.devices.process import check_not_forked
from flax_transformer.errors import InputError
from flax_transformer.fast.search.buckets import search_all
from flax_transformer.model import Transformer
from flax_transformer.model.weights import Params, check_shapes, parameter_shapes
from flax_transformer.translator.engine import Ids


@dataclass(frozen=True, eq=False)
class JaxEngine:
    model: Transformer
    params: Params
    width: int | None = None  # to pad every source to, so that few programs are compiled
    runs_in_background = False

    @classmethod
    def of(cls, saved: runs.SavedModel, width: int | None = None) -> Self:
        check_not_forked()
        start_devices()
        return cls(Transformer(saved.config), jax.device_put(saved.params), width)

    @property
    def config(self) -> ModelConfig:
        return self.model.config

    def starting_with(self, start_id: int) -> Self:
        return replace(self, model=Transformer(replace(self.config, start_id=start_id)))

    def search(
        self,
        sources: Sequence[Ids],
        search: SearchConfig,
        banned: Sequence[Collection[int]] = (),
        seeds: Sequence[int] = (),
    ) -> list[list[Hypothesis]]:
        check_not_forked()
        with explaining_memory("lower --beam or --batch-size"):
            return search_all(self.model, self.params, sources, search, self.width, seeds, banned)

    def score(self, pairs: Sequence[tuple[Ids, Ids]], search: SearchConfig) -> list[float]:
        check_not_forked()
        return log_probabilities(self.model, self.params, pairs, search)

    def attention_weights(self, source: Ids, inputs: Ids) -> dict[str, np.ndarray]:
        """Weights of [layers, heads, queries, keys] for the encoder, the decoder and cross."""
        check_not_forked()
        found = _attention_weights(self.model, self.params, np.array([source]), np.array([inputs]))
        return {kind: np.asarray(found[kind]) for kind in ("encoder", "decoder", "cross")}


def load_checked(run: str | Path) -> runs.SavedModel:
    """A run's model, whose tensors must be those that its settings call for."""
    saved = runs.load_model(run)
    check_shapes(saved.params, parameter_shapes(saved.config), f"the weights in {run}")
    return saved


def checked_copy(config: ModelConfig, params: Params, tokenizer: Tokenizer) -> runs.SavedModel:
    """A user's own weights, which must fit the model and the tokenizer."""
    params = params.get("params", params)
    check_shapes(params, parameter_shapes(config), "the weights")
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params)):
        raise InputError("some weights are not finite; train again with a lower rate")
    fits = min(config.src_vocab_size, config.tgt_vocab_size) >= tokenizer.vocab_size
    if not fits or (config.pad_id, config.eos_id) != (tokenizer.pad_id, tokenizer.eos_id):
        raise InputError(
            f"the tokenizer does not fit the model; create the model with vocabularies of "
            f"{tokenizer.vocab_size}, pad_id={tokenizer.pad_id} and eos_id={tokenizer.eos_id}"
        )
    if config.output_vocab_size not in (None, tokenizer.output_vocab_size):
        raise InputError(
            f"the model's output_vocab_size is {config.output_vocab_size} and the tokenizer's "
            f"is {tokenizer.output_vocab_size}; create the model without one"
        )
    # They are copied because a training step may donate the arrays that it is given.
    copies = jax.tree.map(partial(np.array, dtype=np.float32), params)
    return runs.SavedModel(config, copies, tokenizer)


@partial(jax.jit, static_argnames="model")
def _attention_weights(
    model: Transformer, params: Params, src: Any, tgt: Any
) -> dict[str, jax.Array]:
    _, sown = model.apply({"params": params}, src, tgt, mutable="intermediates")

    def gather(stack: str, attention: str, depth: int) -> jax.Array:
        layers = [sown["intermediates"][stack][f"layers_{i}"] for i in range(depth)]
        return jnp.concatenate([layer[attention]["weights"][0] for layer in layers])

    return {
        "encoder": gather("encoder", "self_attention", model.config.num_layers),
        "decoder": gather("decoder", "self_attention", model.config.decoder_layers),
        "cross": gather("decoder", "cross_attention", model.config.decoder_layers),
    }

"""A model with its weights and tokenizer: it translates, scores, and shows its attention."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import compress, count
from numbers import Integral
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from flax_transformer import runs
from flax_transformer.config import BEAM, Precision, Sampling, SavedConfig, SearchConfig, TextConfig
from flax_transformer.data.pairs import sides_of
from flax_transformer.data.tokenizing import tasks
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.decoding.likelihood import log_probabilities
from flax_transformer.devices.memory import (
    explaining_memory,
)
from flax_transformer.devices.process import check_not_forked
from flax_transformer.errors import InputError, warn
from flax_transformer.fast.search.buckets import LESS_MEMORY, search_all
from flax_transformer.model import Transformer
from flax_transformer.model.weights import Params, check_shapes, parameter_shapes
from flax_transformer.text.bleu import Evaluation, evaluate
from flax_transformer.translator.sentences import Translation, translate_lines

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class AttentionMaps(NamedTuple):
    """Each token's bytes, and weights of [layers, heads, queries, keys] for each kind."""

    source: list[bytes]
    target_inputs: list[bytes]
    target_outputs: list[bytes]
    weights: dict[str, np.ndarray]


class Translator:
    """The best model of a run. Unless asked otherwise, it computes in float32."""

    model: Transformer
    params: Params
    tokenizer: Tokenizer
    search_config: SearchConfig
    text_config: TextConfig

    def __init__(self, run: str | Path) -> None:
        self._hold(load_checked(run))

    @classmethod
    def from_weights(cls, model: Transformer, params: Params, tokenizer: Tokenizer) -> Self:
        """A translator for weights that you trained yourself."""
        config, params = model.config, params.get("params", params)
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
        # A copy, since a training step may donate the arrays that it is given.
        copies = jax.tree.map(partial(np.array, dtype=np.float32), params)
        translator = cls.__new__(cls)
        translator._hold(runs.SavedModel(config, copies, tokenizer))
        return translator

    def save(self, folder: str | Path) -> Path:
        """Write a run, which every command opens, to a new or empty folder."""
        return runs.create_run(
            folder,
            runs.SavedModel(
                self.model.config, self.params, self.tokenizer, self.search_config, self.text_config
            ),
        )

    def translate(
        self,
        texts: Iterable[str],
        beam: int | None = None,
        *,
        batch_size: int | None = None,
        length_penalty: float | None = None,
        **options: Any,
    ) -> list[str]:
        """One translation for each text, with the options of `search`. A `beam` of 1 is greedy."""
        options |= {"beam": beam, "batch_size": batch_size, "length_penalty": length_penalty}
        return [best.text for best, *_ in self.search(texts, **options)]

    def search(
        self,
        texts: Iterable[str],
        n_best: int = 1,
        *,
        beam: int | None = None,
        batch_size: int | None = None,
        length_penalty: float | None = None,
        split: bool | None = None,
        source_language: str | None = None,
        target_language: str | None = None,
        sample: bool = False,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        precision: Precision = "float32",
        _first_line: int = 1,
        _seen: Counter[int] | None = None,
    ) -> list[list[Translation]]:
        """Each text's `n_best` translations, best first, each with a `.text` and a `.score`.

        The beam is by default 4, or `n_best` if that is wider, and the `length_penalty` is the
        model's own. A text is `split` into sentences unless the model is an imported BART, Pegasus
        or T5. `sample` draws a translation instead.
        The two languages choose the prefix or the tags of a model that knows several.
        A `precision` of "bf16" or "auto" is faster, but lets the batch decide a near tie.
        """
        check_not_forked()
        ready = self._directed(source_language, target_language)
        sampling = Sampling(temperature, top_k, top_p)
        if not sample and (sampling != Sampling() or seed is not None):
            raise InputError("--temperature, --top-k, --top-p and --seed need --sample")
        if beam is None:
            beam = 1 if sample else max(BEAM, n_best) if isinstance(n_best, int) else BEAM
        if length_penalty is None:
            length_penalty = self.search_config.length_penalty
        how: dict[str, Any] = {"sampling": sampling if sample else None, "precision": precision}
        search = replace(
            ready.search_config,
            beam=beam,
            n_best=n_best,
            length_penalty=length_penalty,
            batch_size=batch_size,
            **how,
        )
        if isinstance(texts, str):
            raise InputError("translate takes a list of texts; put a single one in brackets")
        lines = list(texts)
        for number, line in enumerate(lines, _first_line):
            if not isinstance(line, str):
                raise InputError(f"line {number} is {type(line).__name__}, not text")
            if re.search("[\ud800-\udfff]", line):
                raise InputError(f"line {number} is not valid Unicode; save or send it as UTF-8")
        seeds = _seeds(lines, seed, Counter() if _seen is None else _seen) if sample else []
        with explaining_memory(LESS_MEMORY):
            return translate_lines(
                ready.model,
                self.params,
                ready.tokenizer,
                lines,
                search,
                self.text_config,
                _first_line,
                split,
                seeds,
            )

    def score(
        self,
        pairs: Iterable[tuple[str, str]],
        *,
        source_language: str | None = None,
        target_language: str | None = None,
    ) -> list[float]:
        """The log-probability of each target, with its end token, given its source.

        A pair that is too long for the model gets −inf, with a warning.
        """
        ready = self._directed(source_language, target_language)
        return [log_prob for log_prob, _ in ready._score(pairs, count(1))]

    def evaluate(
        self, pairs: Iterable[tuple[str, str]], against: "Translator | None" = None, **options: Any
    ) -> Evaluation:
        """Translate the sources, with the `options` of `translate`, and score that by sacreBLEU.

        `against` is another translator, for a paired test of the two.
        """
        sources, references = sides_of(pairs)
        if not sources:
            raise InputError("there are no pairs to evaluate on")
        if not isinstance(against, Translator | None):
            raise InputError("against takes a translator, such as ft.load(run)")
        found = self.translate(sources, **options)
        other = against.translate(sources, **options) if against else None
        return evaluate(found, references, other)

    def attention(self, text: str, target: str | None = None) -> "Figure":
        """Every layer's and head's weights, for the model's own translation or for `target`."""
        from flax_transformer.plots.attention import attention_figure

        return attention_figure(*self.attention_maps(text, target))

    def attention_maps(self, text: str, target: str | None = None) -> AttentionMaps:
        """The tokens and weights that `attention` draws, as arrays."""
        check_not_forked()
        model, tokenizer = self.model, self.tokenizer
        source = self._encode(text, target=False)
        if target is None:
            outputs = search_all(model, self.params, [source], self.search_config)[0][0].ids
        else:
            outputs = self._encode(target, target=True)
        inputs = [model.config.start_id, *outputs[:-1]]
        weights = _attention_weights(model, self.params, np.array([source]), np.array([inputs]))
        return AttentionMaps(
            tokenizer.token_bytes(source),
            tokenizer.token_bytes(inputs, target=True),
            tokenizer.token_bytes(outputs, target=True),
            {kind: np.asarray(weights[kind]) for kind in ("encoder", "decoder", "cross")},
        )

    def _hold(self, saved: runs.SavedModel) -> None:
        check_not_forked()
        self.model, self.tokenizer = Transformer(saved.config), saved.tokenizer
        self.params = jax.device_put(saved.params)
        self.search_config, self.text_config = saved.search, saved.text

    def _directed(self, source: str | None, target: str | None) -> Self:
        """The same weights, told to translate between these languages."""
        config, other = SavedConfig(self.model.config, self.search_config), copy(self)
        other.tokenizer = tasks.directed(
            self.tokenizer, source, target, self.text_config.language_pair
        )
        tasks.check_directed(other.tokenizer)
        config = tasks.steered(config, other.tokenizer)
        other.model, other.search_config = self.model.clone(config=config.model), config.search
        return other

    def _score(
        self, pairs: Iterable[tuple[str, str]], numbers: Iterable[int]
    ) -> list[tuple[float, int]]:
        """Each pair's log-probability and its target's tokens. A warning names it by `numbers`."""
        check_not_forked()
        sources, targets = ([text.strip() for text in side] for side in sides_of(pairs))
        sides = self.tokenizer.encode(sources), self.tokenizer.encode(targets, target=True)
        ids, limit = list(zip(*sides, strict=True)), self.model.config.max_length
        fits = [max(map(len, pair)) <= limit for pair in ids]
        if over := [number for fitting, number in zip(fits, numbers, strict=False) if not fitting]:
            warn(f"pairs of over {limit} tokens, such as pair {over[0]}, get no score")
        found = iter(
            log_probabilities(
                self.model, self.params, list(compress(ids, fits)), self.search_config
            )
        )
        scores = [next(found) if fitting else -math.inf for fitting in fits]
        return list(zip(scores, map(len, sides[1]), strict=True))

    def _encode(self, text: str, target: bool) -> list[int]:
        tasks.check_directed(self.tokenizer)
        name, limit = "target" if target else "text", self.model.config.max_length
        if not text.strip():
            raise InputError(f"the {name} is empty; give a sentence")
        (ids,) = self.tokenizer.encode([text.strip()], target)
        if len(ids) > limit:
            raise InputError(
                f"the {name} has {len(ids)} tokens but the model takes {limit}; shorten it"
            )
        return ids


def _seeds(lines: list[str], seed: int | None, seen: Counter[int]) -> list[int]:
    """From the seed, the line's text and how often that has come, so other lines do not matter."""
    if not isinstance(seed, Integral | None):
        raise InputError(f"seed (--seed) must be a whole number, not {seed!r}")
    seeds = []
    for line in lines:
        text = unicodedata.normalize("NFC", line.strip())
        key = Random(None if seed is None else f"{seed} {text}").getrandbits(64)
        seen[key] += 1
        seeds.append(Random(key + seen[key]).getrandbits(32))
    return seeds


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


def load_checked(run: str | Path) -> runs.SavedModel:
    """A run's model, whose tensors must be those that its settings call for."""
    saved = runs.load_model(run)
    check_shapes(saved.params, parameter_shapes(saved.config), f"the weights in {run}")
    return saved

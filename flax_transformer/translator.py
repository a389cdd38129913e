"""A trained model, ready to translate and to show its attention."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from flax_transformer import device, runs
from flax_transformer.config import ModelConfig
from flax_transformer.decoding.batching import SearchConfig, search_all
from flax_transformer.decoding.sentences import Translation, translate_lines
from flax_transformer.errors import InputError
from flax_transformer.model import Transformer

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class AttentionMaps(NamedTuple):
    """Each token's bytes, and weights of [layers, heads, queries, keys] for each kind."""

    source: list[bytes]
    target_inputs: list[bytes]
    target_outputs: list[bytes]
    weights: dict[str, np.ndarray]


class Translator:
    """The best model of a run. It computes in float32 on every device."""

    def __init__(self, run: str | Path) -> None:
        device.run_on_calling_thread()
        device.keep_compiled_programs()
        config, params, self._tokenizer = runs.load_model(run)
        self._model = Transformer(config)
        check_weights(config, params, run)
        self._params = jax.device_put(params)

    def translate(
        self,
        texts: Iterable[str],
        beam: int = 4,
        *,
        batch_size: int | None = None,
        length_penalty: float = 1.0,
    ) -> list[str]:
        """One translation for each text. A `beam` of 1 is greedy."""
        search = SearchConfig(beam, 1, length_penalty, batch_size)
        return [best.text for best, *_ in self._search(texts, search)]

    def attention(self, text: str, target: str | None = None) -> "Figure":
        """Every layer's and head's weights, for the model's own translation or for `target`."""
        from flax_transformer.plots.attention import attention_figure

        return attention_figure(*self.attention_maps(text, target))

    def _search(
        self, texts: Iterable[str], search: SearchConfig, first_line: int = 1
    ) -> list[list[Translation]]:
        if isinstance(texts, str):
            raise InputError("translate takes a list of texts; put a single one in brackets")
        lines = list(texts)
        for number, line in enumerate(lines, first_line):
            if not isinstance(line, str):
                raise InputError(f"line {number} is {type(line).__name__}, not text")
        with device.explaining_memory("lower --batch-size or --beam"):
            return translate_lines(
                self._model, self._params, self._tokenizer, lines, search, first_line
            )

    def attention_maps(self, text: str, target: str | None = None) -> AttentionMaps:
        """The tokens and weights that `attention` draws, as arrays."""
        model, tokenizer = self._model, self._tokenizer
        source = self._encode(text, target=False)
        if target is None:
            outputs = search_all(model, self._params, [source], SearchConfig())[0][0].ids
        else:
            outputs = self._encode(target, target=True)
        inputs = [model.config.start_id, *outputs[:-1]]
        weights = _attention_weights(model, self._params, np.array([source]), np.array([inputs]))
        return AttentionMaps(
            tokenizer.token_bytes(source),
            tokenizer.token_bytes(inputs, target=True),
            tokenizer.token_bytes(outputs, target=True),
            {kind: np.asarray(weights[kind]) for kind in ("encoder", "decoder", "cross")},
        )

    def _encode(self, text: str, target: bool) -> list[int]:
        name, limit = "target" if target else "text", self._model.config.max_length
        if not text.strip():
            raise InputError(f"the {name} is empty; give a sentence")
        (ids,) = self._tokenizer.encode([text.strip()], target)
        if len(ids) > limit:
            raise InputError(
                f"the {name} has {len(ids)} tokens but the model takes {limit}; shorten it"
            )
        return ids


@partial(jax.jit, static_argnames="model")
def _attention_weights(
    model: Transformer, params: dict[str, Any], src: Any, tgt: Any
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


def check_weights(config: ModelConfig, params: dict[str, Any], run: str | Path) -> None:
    """Name the first tensor that is missing, extra or misshapen for `config`."""
    model, ids = Transformer(config), jax.ShapeDtypeStruct((1, 1), jnp.int32)
    wanted = jax.eval_shape(lambda ids: model.init(jax.random.key(0), ids, ids), ids)["params"]
    shapes: Sequence[dict[str, tuple]] = [
        {name: leaf.shape for name, leaf in flatten_dict(tree, sep=".").items()}
        for tree in (wanted, params)
    ]
    for name in sorted(shapes[0] | shapes[1]):
        expected, found = (each.get(name, "no such tensor") for each in shapes)
        if expected != found:
            raise InputError(
                f"the weights in {run} do not match its config.json: for {name} it wants "
                f"{expected} but finds {found}; restore both files from the same run"
            )

"""One layer, small enough to follow by hand, through the real modules of both frameworks.

`notebook_trace.json` holds the inputs of a notebook that works this layer out step by step, and
every tensor that it prints, to two decimals. The values here are recorded from the modules. To show
one as the notebook does it may be rescaled, transposed or have its bias taken off, and no more.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import torch
from flax.traverse_util import unflatten_dict
from jaxtyping import Array, Float

from flax_transformer.config import ModelConfig
from flax_transformer.interop.twin import table_for
from flax_transformer.model import attention, embeddings, feed_forward, linear, masks, norm
from flax_transformer.parity.compiling import quick_jit
from flax_transformer.parity.record import Call, record_flax, record_torch
from flax_transformer.parity.report import Check
from torch_reference import config as twin_config
from torch_reference.model import attention as twin_attention
from torch_reference.model import embeddings as twin_embeddings
from torch_reference.model import feed_forward as twin_feed_forward
from torch_reference.model import linear as twin_linear
from torch_reference.model import masks as twin_masks
from torch_reference.model import norm as twin_norm

__all__ = ["trace"]

NOTEBOOK_TOLERANCE = 0.005  # half of the last printed digit
FRAMEWORK_TOLERANCE = 1e-5

TOKENS, WIDTH, HEADS, HIDDEN, VOCABULARY = 5, 4, 2, 8, 10
HEAD_DIM = WIDTH // HEADS
# The notebook adds i to every feature of token i, which is a learned table with those rows.
SETTINGS: dict[str, Any] = {
    "src_vocab_size": VOCABULARY,
    "tgt_vocab_size": VOCABULARY,
    "embed_dim": WIDTH,
    "num_heads": HEADS,
    "max_length": TOKENS,
    "positions": "learned",
    "scale_embeddings": False,
    "dropout": 0.0,
}

Shown = dict[str, tuple[str, str, np.ndarray]]  # name → section, formula, value


@dataclass(frozen=True)
class Step:
    """One tensor, as each of the three has it. A masked cell is −inf."""

    name: str
    section: str
    formula: str
    flax: np.ndarray
    torch: np.ndarray
    notebook: np.ndarray

    @property
    def checks(self) -> tuple[Check, Check]:
        notebook = max(_distance(self.flax, self.notebook), _distance(self.torch, self.notebook))
        frameworks = _distance(self.flax, self.torch)
        return (
            Check(self.name, notebook, NOTEBOOK_TOLERANCE, "against the notebook"),
            Check(self.name, frameworks, FRAMEWORK_TOLERANCE, "Flax against PyTorch"),
        )

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)


class FlaxLayer(nn.Module):
    """The notebook's wiring. It has no residual after the feed-forward."""

    def setup(self) -> None:
        self.positions = embeddings.PositionalEncoding(ModelConfig(**SETTINGS))
        self.attention_norm = norm.LayerNorm()
        self.attention = attention.MultiHeadAttention(WIDTH, HEADS, 0.0)
        self.feed_norm = norm.LayerNorm()
        self.feed_forward = feed_forward.FeedForward(WIDTH, HIDDEN, "relu", 0.0)
        self.next_layer = linear.Linear(WIDTH)
        self.next_norm = norm.LayerNorm()
        self.logits = linear.Linear(VOCABULARY)

    def __call__(self, x: Float[Array, "1 tokens width"]) -> Float[Array, "1 tokens vocab"]:
        x = self.positions(x, jax.numpy.arange(TOKENS)[None], False)
        y = self.attention_norm(x)
        x = x + self.attention(y, self.attention.project(y), masks.causal_mask(TOKENS)[None], False)
        x = self.feed_forward(self.feed_norm(x), False)
        return jax.nn.softmax(self.logits(self.next_norm(self.next_layer(x))))


class TorchLayer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.positions = twin_embeddings.PositionalEncoding(twin_config.ModelConfig(**SETTINGS))
        self.attention_norm = twin_norm.LayerNorm(WIDTH)
        self.attention = twin_attention.MultiHeadAttention(WIDTH, HEADS, 0.0)
        self.feed_norm = twin_norm.LayerNorm(WIDTH)
        self.feed_forward = twin_feed_forward.FeedForward(WIDTH, HIDDEN, "relu", 0.0)
        self.next_layer = twin_linear.Linear(WIDTH, WIDTH)
        self.next_norm = twin_norm.LayerNorm(WIDTH)
        self.logits = twin_linear.Linear(WIDTH, VOCABULARY)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.positions(x, torch.arange(TOKENS)[None])
        y = self.attention_norm(x)
        x = x + self.attention(y, self.attention.project(y), twin_masks.causal_mask(TOKENS)[None])
        x = self.feed_forward(self.feed_norm(x))
        return self.logits(self.next_norm(self.next_layer(x))).softmax(-1)


def read_notebook() -> dict[str, dict[str, np.ndarray]]:
    """The notebook's `inputs` and its `printed` tensors, by name."""
    stored = json.loads((files(__package__) / "notebook_trace.json").read_text(encoding="utf-8"))
    return {
        part: {name: np.array(values, np.float64) for name, values in stored[part].items()}
        for part in ("inputs", "printed")
    }


def trace(inputs: Mapping[str, np.ndarray] | None = None) -> list[Step]:
    """Every printed tensor, in the notebook's order. `inputs` replace those of the notebook."""
    notebook = read_notebook()
    given = {**notebook["inputs"], **(inputs or {})}
    weights, x = _weights(given), given["emb"][None]

    def recorded(params: dict[str, Any], x: Array) -> list[Call]:
        with record_flax() as calls:
            FlaxLayer().apply({"params": params}, x)
        return calls

    with jax.enable_x64(True):
        flax_calls = jax.device_get(quick_jit(recorded)(unflatten_dict(weights, sep="."), x))

    layer = TorchLayer().double().eval()
    table = table_for({name: weight.shape for name, weight in weights.items()})
    carried = {row.torch_name: torch.tensor(row.carry(weights[row.flax_name])) for row in table}
    layer.load_state_dict(carried)
    with torch.no_grad(), record_torch(layer) as torch_calls:
        layer(torch.tensor(x))

    in_flax, in_torch = _shown(flax_calls, weights), _shown(torch_calls, weights)
    return [
        Step(name, *in_flax[name], in_torch[name][-1], printed)
        for name, printed in notebook["printed"].items()
    ]


def _weights(given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The notebook's matrices as Flax parameters. The heads of a projection lie side by side."""
    kernels = {
        "attention.query": np.hstack([given["Wq1"], given["Wq2"]]),
        "attention.key": np.hstack([given["Wk1"], given["Wk2"]]),
        "attention.value": np.hstack([given["Wv1"], given["Wv2"]]),
        "attention.output": given["Wo"],
        "feed_forward.expand": given["Wff1"],
        "feed_forward.contract": given["Wff2"],
        "next_layer": given["Wnext"],
        "logits": given["Wlin"],
    }
    biases = {"feed_forward.expand": given["Bff1"], "feed_forward.contract": given["Bff2"]}
    weights: dict[str, np.ndarray] = {
        "positions.table.embedding": np.outer(np.arange(TOKENS), np.ones(WIDTH))
    }
    for name, kernel in kernels.items():
        weights[f"{name}.kernel"] = kernel
        weights[f"{name}.bias"] = biases.get(name, np.zeros(kernel.shape[1]))
    for name in ("attention_norm", "feed_norm", "next_norm"):
        weights[f"{name}.scale"], weights[f"{name}.bias"] = np.ones(WIDTH), np.zeros(WIDTH)
    return weights


def _shown(calls: Sequence[Call], weights: Mapping[str, np.ndarray]) -> Shown:
    """One framework's recording under the notebook's names, without the batch axis."""
    calls = [call for call in calls if call.method == "__call__"]
    into = {call.name: [each[0] for each in call.inputs] for call in calls}
    out = {call.name: call.output[0] for call in calls}

    scaled, mask = into["attention.softmax"]
    mask, joined = mask[0], into["attention.output"][0]
    heads = {"Mask": ("1 where a token may look: at itself and before", mask.astype(float))}
    for head in range(HEADS):
        n, columns = head + 1, slice(head * HEAD_DIM, (head + 1) * HEAD_DIM)
        for letter, part in (("q", "query"), ("k", "key"), ("v", "value")):
            kernel = weights[f"attention.{part}.kernel"][:, columns]
            heads[f"W{letter}{n}"] = (f"the {part} weights of head {n}", kernel)
            product = out[f"attention.{part}"][:, columns]
            heads[f"{letter.upper()}{n}"] = (f"emb_pos_ln·W{letter}{n}", product)
        scores = scaled[head] * math.sqrt(HEAD_DIM)  # the notebook prints them before scaling
        masked, shares = np.where(mask, scores, -np.inf), out["attention.softmax"][head]
        heads |= {
            f"K{n}T": (f"K{n}ᵀ", out["attention.key"][:, columns].T),
            f"Scores{n}": (f"Q{n}·K{n}ᵀ", scores),
            f"Scores{n}_masked": (f"Scores{n}, with −inf where Mask is 0", masked),
            f"Scores{n}_softmax": (f"softmax(Scores{n}_masked / √{HEAD_DIM})", shares),
            f"Z{n}": (f"Scores{n}_softmax·V{n}", joined[:, columns]),
        }

    expanded, first_bias = out["feed_forward.expand"], weights["feed_forward.expand.bias"]
    contracted, second_bias = out["feed_forward.contract"], weights["feed_forward.contract.bias"]
    sections = {
        "Embeddings": {
            "emb": ("a vector for each token", into["positions"][0]),
            "pos": ("row i is i everywhere", out["positions.table"]),
            "emb_pos": ("emb + pos", out["positions"]),
            "emb_pos_ln": ("LayerNorm(emb_pos)", out["attention_norm"]),
        },
        "Attention": heads
        | {
            "Wo": ("the weights that mix the heads", weights["attention.output.kernel"]),
            "Z": ("Z1 and Z2, side by side", joined),
            "attention_out": ("Z·Wo", out["attention"]),
            "attention_residual": ("emb_pos + attention_out", into["feed_norm"][0]),
            "attention_residual_ln": ("LayerNorm(attention_residual)", out["feed_norm"]),
        },
        "Feed-forward": {
            "Wff1": ("the weights that expand", weights["feed_forward.expand.kernel"]),
            "Wff2": ("the weights that contract", weights["feed_forward.contract.kernel"]),
            "Bff1": ("the first bias", first_bias),
            "Bff2": ("the second bias", second_bias),
            "ff1_product": ("attention_residual_ln·Wff1", expanded - first_bias),
            "ff1_biased": ("ff1_product + Bff1", expanded),
            "ff1_relu": ("max(ff1_biased, 0)", into["feed_forward.contract"][0]),
            "ff2_product": ("ff1_relu·Wff2", contracted - second_bias),
            "ff2_biased": ("ff2_product + Bff2", contracted),
        },
        "Output": {
            "next_layer_ln": ("LayerNorm(ff2_biased·Wnext)", out["next_norm"]),
            "Wlin": ("the weights that score each word", weights["logits.kernel"]),
            "Logits": ("next_layer_ln·Wlin", out["logits"]),
            "Probs": ("softmax(Logits)", out[""]),
        },
    }
    return {
        name: (section, formula, np.asarray(value))
        for section, steps in sections.items()
        for name, (formula, value) in steps.items()
    }


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    """The largest absolute difference. Two masked cells are equal; a NaN is infinitely far."""
    if first.shape != second.shape:
        return math.inf
    differ = first != second
    distance = float(np.abs(first[differ] - second[differ]).max(initial=0))
    return math.inf if math.isnan(distance) else distance

"""The weights with nothing left implicit, as other libraries store them.

Our settings can leave tensors out: tied embeddings, sinusoids, a missing output bias. The explicit
form holds them all, under the twin's names and in its layout, so a format's table only renames.
"""

import re
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from flax_transformer.config import BANNED_LOGIT, ModelConfig
from flax_transformer.errors import InputError
from flax_transformer.interop.twin import from_torch, to_torch, weight_table
from flax_transformer.model.embeddings import FIXED_POSITIONS

Tensors = dict[str, np.ndarray]

SOURCE, TARGET, OUTPUT = (f"{side}_embedding.weight" for side in ("src", "tgt", "output"))
POSITIONS = ("encoder.positions.table.weight", "decoder.positions.table.weight")
BIAS = "output_bias"


def names(config: ModelConfig) -> set[str]:
    """Those of the explicit form's tensors."""
    fixed = POSITIONS if config.positions in FIXED_POSITIONS else ()
    return {row.torch_name for row in weight_table(config)} | {SOURCE, OUTPUT, BIAS, *fixed}


def to_explicit(config: ModelConfig, params: Mapping[str, Any]) -> Tensors:
    tensors = to_torch(config, params)
    implied = {
        SOURCE: tensors[TARGET],
        OUTPUT: tensors[TARGET],
        BIAS: np.zeros(config.tgt_vocab_size, np.float32),
        **fixed_positions(config, config.max_length),
    }
    tensors = implied | tensors
    return tensors | {BIAS: tensors[BIAS] + output_ban(config)}


def output_ban(config: ModelConfig) -> np.ndarray:
    """Other libraries score every token, so a bias rules out those that only sources hold."""
    bias = np.zeros(config.tgt_vocab_size, np.float32)
    bias[config.num_outputs :] = BANNED_LOGIT
    return bias


def from_explicit(config: ModelConfig, tensors: Tensors) -> dict[str, Any]:
    """Flax parameters, without the tensors that `config` implies."""
    if config.output_bias:
        tensors = tensors | {BIAS: tensors[BIAS] - output_ban(config)}
    kept = {row.torch_name: tensors[row.torch_name] for row in weight_table(config)}
    return from_torch(config, kept)


def split_name(name: str, modules: Container[str], library: str) -> tuple[str, str, str]:
    """Split a tensor's name into its stack or layer, one of `modules`, and weight or bias."""
    parts = re.fullmatch(r"(\w+(?:\.layers\.\d+)?)\.(.+)\.(weight|bias)", name)
    if not parts or parts[2] not in modules:
        raise InputError(f"{library} has no place for {name}; use --to torch")
    return parts[1], parts[2], parts[3]


def fixed_positions(config: ModelConfig, length: int) -> Tensors:
    """Both stacks' tables, if a formula gives them."""
    if config.positions not in FIXED_POSITIONS:
        return {}
    table = FIXED_POSITIONS[config.positions](length, config.embed_dim)
    return dict.fromkeys(POSITIONS, table.astype(np.float32))


def sines_first(embed_dim: int) -> np.ndarray:
    """The order of features that turns sin, cos, sin, cos, … into all sines, then all cosines."""
    return np.concatenate([np.arange(0, embed_dim, 2), np.arange(1, embed_dim, 2)])


def reorder_features(tensors: Tensors, order: np.ndarray) -> Tensors:
    """The same model, with the features of its residual stream in another order.

    Every tensor that reads or writes that stream is reordered alike, so the logits do not change.
    """

    def reorder(name: str, tensor: np.ndarray) -> np.ndarray:
        if name == BIAS or re.search(r"\.(query|key|value|expand)\.bias$", name):
            return tensor
        writes = re.search(r"\.(output|contract)\.weight$", name)
        return tensor.take(order, axis=0 if writes else -1)

    return {name: reorder(name, tensor) for name, tensor in tensors.items()}

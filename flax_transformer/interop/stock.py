"""Our model in the terms of transformers: its class, its settings, and its tensors' names."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from flax_transformer.config import ModelConfig
from flax_transformer.errors import InputError
from flax_transformer.interop.classic import novel_settings
from flax_transformer.interop.explicit import (
    BIAS,
    OUTPUT,
    POSITIONS,
    SOURCE,
    TARGET,
    explicit_shapes,
    split_name,
)
from flax_transformer.interop.families import FAMILIES, T5, Family

# Our exports keep their run's settings under this key of config.json.
OWN_SETTINGS = "flax_transformer"

ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_tanh": "gelu_new", "silu": "silu"}
GATED = {"gelu": "gelu_python", "gelu_tanh": "gelu"}  # T5 reads gated-gelu as the tanh form
# The settings that may be left out, and the properties that give their values.
RESOLVED = {
    "num_decoder_layers": "decoder_layers",
    "head_size": "head_width",
    "ff_dim": "hidden_dim",
    "inner_dropout": "inner_rate",
}


def family_of(config: ModelConfig) -> Family:
    """The class that computes what `config` describes, or an error that names the obstacle."""

    def obstacles(family: Family) -> str:
        free = dict.fromkeys([*family.layout.keys, *(["gated"] if family.layout is T5 else [])])
        fixed = {name: [value] for name, value in family.fixed.items()}
        return novel_settings(config, {"activation": ACTIVATIONS, **free, **fixed})

    # The positions choose the group of classes, and the norms the class.
    own_positions = [it for it in FAMILIES if it.fixed.get("positions") == config.positions]
    family = min(own_positions or FAMILIES, key=lambda it: obstacles(it).count("="))
    if novel := obstacles(family):
        beside = f" beside positions = {config.positions!r}" if own_positions else ""
        raise InputError(f"export --to transformers cannot express {novel}{beside}; use --to torch")
    if config.has_final_norm != config.pre_norm:
        obstacle = f"pre_norm = {config.pre_norm} with final_norm = {config.final_norm}".lower()
    elif config.src_vocab_size != config.tgt_vocab_size and family.model_type != "marian":
        obstacle = "src_vocab_size unequal to tgt_vocab_size with pre_norm or embed_norm"
    else:
        return family
    raise InputError(
        f"no stock class of transformers can express {obstacle}; use --to torch or --to ctranslate2"
    )


def stock_names(config: ModelConfig) -> dict[str, str]:
    """For each tensor of the explicit form that the class stores, its name in transformers."""
    family = family_of(config)
    layout, names = family.layout, {}
    implied = [BIAS, *POSITIONS] if "positions" in family.fixed else []
    for name in explicit_shapes(config):
        if name in implied:
            continue
        if name in layout.tables:
            names[name] = layout.tables[name]
            continue
        scope, module, leaf = split_name(name, layout.modules, "transformers")
        last = 2 if scope.startswith("decoder") else 1
        second = "_1" if config.gated else ""
        module = layout.modules[module].format(last=last, second=second)
        names[name] = f"{layout.scope}{scope.replace('layers', layout.layers)}.{module}.{leaf}"
    return names


def t5_factors(config: ModelConfig, scales_output: bool) -> dict[str, float]:
    """T5's tensors are ours times these, since it scales neither its inputs nor its scores.

    If it `scales_output`, it divides the decoder's output by √width, as T5 1.0 does.
    """
    root = math.sqrt(config.embed_dim)
    inputs = root if config.scale_embeddings else 1.0
    output = inputs if config.tie_embeddings else 1.0
    queries = [name for name in explicit_shapes(config) if name.endswith(".query.weight")]
    return dict.fromkeys(queries, config.head_width**-0.5) | {
        SOURCE: inputs,
        TARGET: inputs,
        OUTPUT: output,
        "decoder.norm.weight": (root if scales_output else 1.0) / output,
    }


def stock_settings(config: ModelConfig) -> dict[str, Any]:
    """The content of config.json."""
    family = family_of(config)
    settings = {
        "model_type": family.model_type,
        "architectures": [family.architecture],
        "is_encoder_decoder": True,
        "dtype": "float32",
        "vocab_size": config.src_vocab_size,
        **{
            key: getattr(config, RESOLVED.get(name, name))
            for name, keys in family.layout.keys.items()
            for key in keys.split()
        },
        "pad_token_id": config.pad_id,
        "bos_token_id": config.start_id,
        "decoder_start_token_id": config.start_id,
        "eos_token_id": config.eos_id,
        "forced_eos_token_id": None,
    }
    activation = ACTIVATIONS[config.activation]
    if family.layout is T5:
        gated = f"gated-{GATED.get(config.activation, activation)}"
        return settings | {"feed_forward_proj": gated if config.gated else activation}
    if family.model_type == "marian":
        settings["decoder_vocab_size"] = config.tgt_vocab_size
        settings["share_encoder_decoder_embeddings"] = config.shares_source_embedding
    return settings | {"activation_function": activation}


def stock_logits(model: Any, source: list[int], decoder_input: list[int]) -> np.ndarray:
    import torch

    with torch.no_grad():
        output = model(torch.tensor([source]), decoder_input_ids=torch.tensor([decoder_input]))
    return output.logits[0].numpy()


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back transformers' progress bars and advice, which are about calls that we make."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()

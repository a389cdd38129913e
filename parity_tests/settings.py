"""The models that the suite compares. Equal settings share their compiled programs."""

from dataclasses import fields, replace
from typing import Literal, get_args, get_origin

import pytest

from flax_transformer.config import T5_FORM, ModelConfig, SavedConfig
from flax_transformer.parity.twin.subject import SMALL_MODEL, fresh_subject

SETTINGS = {
    "default": {"num_decoder_layers": 1, "output_vocab_size": 29},
    "post-norm": {
        "src_vocab_size": 41,
        "share_inputs": True,  # which unequal vocabularies cannot
        "num_layers": 1,
        "num_decoder_layers": 2,
        "ff_dim": 44,
        "dropout": 0.2,
        "inner_dropout": 0.3,
        "pre_norm": False,
        "embed_norm": True,
        "positions": "learned",
        "activation": "gelu",
        "scale_embeddings": False,
        "output_bias": True,
        "max_length": 12,
        "start_id": 2,  # BART starts from </s>, and must then write <s>
        "forced_first_id": 0,
        "no_repeat_ngram": 2,
        "translates": False,
    },
    "untied": {
        "embed_dim": 39,
        "num_heads": 3,
        "num_layers": 1,
        "final_norm": False,
        "activation": "silu",
        "tie_embeddings": False,
        "embed_init": "xavier",
        "pad_id": 36,  # Marian starts from <pad>
        "start_id": 36,
        "eos_id": 0,
        "output_ratio": 1.0,
        "longest_output": 8,
        "length_penalty": 1.5,
        "renormalize": True,
        "language_pair": "en:zh",
    },
    # What `train` builds unless it is told otherwise.
    "trained": {**T5_FORM, "num_layers": 1, "inner_dropout": 0.0, "output_vocab_size": 29},
    "t5": {
        "num_layers": 1,
        "head_size": 6,
        "norm": "rms",
        "norm_eps": 1e-6,
        "positions": "relative",
        "relative_buckets": 8,  # few enough for short sentences to reach the shared ones
        "relative_distance": 7,
        "activation": "gelu_tanh",
        "gated": True,
        "bias": False,
        "tie_embeddings": False,
        "share_inputs": True,
    },
    "rotary": {
        "num_layers": 1,
        "positions": "rotary",
        "qk_norm": True,
        "gated": True,
        "bias": False,
    },
}


def choices(option):
    if get_origin(option.type) is Literal:
        return get_args(option.type)
    return (False, True) if option.type is bool else ()


# A choice that those leave out gets a model of its own, so a new option is compared unasked.
ALL_SETTINGS = SETTINGS | {
    f"{option.name}={choice}": {"num_layers": 1, option.name: choice}
    for option in fields(ModelConfig)
    for choice in choices(option)
    if choice not in {each.get(option.name, option.default) for each in SETTINGS.values()}
}


# These stages compile with all of XLA's optimisations, which takes a third of a setting's time.
# The quick tests run them for two settings. Other stages check the same code for all.
OPTIMISED_STAGES = ("the packed step in float32", "decoding in float32")
ALWAYS_OPTIMISED = ("default", "trained")


def using(setting):
    """A mark that keeps a setting's tests in one process, where they share its programs."""
    return pytest.mark.xdist_group(setting)


def config_for(setting, **changes):
    return SavedConfig.from_table(SMALL_MODEL | ALL_SETTINGS[setting] | changes).model


def subject_for(setting, seed=0, **changes):
    model, search, _ = SavedConfig.from_table(SMALL_MODEL | ALL_SETTINGS[setting] | changes)
    return replace(fresh_subject(model, seed), search=search)

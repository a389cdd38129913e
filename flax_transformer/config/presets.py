"""Where `train` departs from the configs' defaults, and the recipes of `--preset`."""

from typing import Any

from flax_transformer.config.model import ModelConfig

# The defaults of `ModelConfig` are the classic Transformer. `train` changes these, as T5 did.
T5_FORM: dict[str, Any] = {
    "positions": "relative",
    "norm": "rms",
    "bias": False,
    "gated": True,
    "activation": "silu",
}
CLASSIC_FORM = {name: getattr(ModelConfig, name) for name in T5_FORM}

# `train` fits these to the corpus and the budget. Their declared defaults serve `create_model`
# and a loop of one's own.
BY_RULE = (
    *("vocab_size", "embed_dim", "num_layers", "num_heads", "ff_dim", "dropout", "inner_dropout"),
    *("batch_tokens", "optimizer", "lr", "weight_decay", "valid_pairs", "keep_by"),
    *("variation", "concatenation"),
    *T5_FORM,
)

PRESETS: dict[str, dict[str, Any]] = {
    "classic": CLASSIC_FORM,
    "tutorial": {
        **CLASSIC_FORM,
        "embed_dim": 512,
        "num_layers": 6,
        "num_heads": 8,
        "dropout": 0.1,
        "inner_dropout": None,
        "embed_init": "xavier",
        "branch_init": 1.0,
        "max_length": 128,
        "vocab_size": 10_000,
        "batch_pairs": 128,
        "variation": 0.0,
        "concatenation": 0.0,
        "optimizer": "adamw",
        "lr": 1e-3,
        "warmup": 0.1,
        "weight_decay": 0.01,
        "clip_norm": 0.0,
        "label_smoothing": 0.1,
        "keep_by": "bleu",
        "epochs": 10,
    },
}

"""The settings that other libraries' Transformers have too.

A setting or a choice that is not named here counts as one that they lack, so a new option of our
model is refused by name until someone teaches the tables about it.
"""

from collections.abc import Container, Mapping
from dataclasses import fields

from flax_transformer.config import ModelConfig

Choices = Mapping[str, Container | None]  # None allows any value

CHOICES = {"positions": ("sinusoidal", "learned"), "activation": ("relu", "gelu", "silu")}

CLASSIC = {
    *CHOICES,
    *("src_vocab_size", "tgt_vocab_size", "max_length", "embed_dim", "ff_dim", "num_heads"),
    *("num_layers", "num_decoder_layers", "dropout", "inner_dropout", "embed_init"),
    *("pre_norm", "final_norm", "embed_norm", "tie_embeddings", "scale_embeddings", "output_bias"),
    *("pad_id", "start_id", "eos_id", "output_vocab_size", "share_inputs"),
}


def novel_settings(config: ModelConfig, own: Choices | None = None) -> str:
    """The settings of `config` that a library lacks, such as `norm = 'rms'`, or an empty string.

    `own` holds the values that this library allows beside or in place of the classic ones. Any
    other setting must have its default, which is taken to mean the classic Transformer.
    """
    usual = {each.name: [each.default] for each in fields(config) if each.name not in CLASSIC}
    allowed: Choices = {**CHOICES, **usual, **(own or {})}
    return ", ".join(
        f"{name} = {getattr(config, name)!r}"
        for name, values in allowed.items()
        if values is not None and getattr(config, name) not in values
    )

"""The stock classes of transformers that can hold our model: a table of settings and of names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from flax_transformer.interop.explicit import BIAS, OUTPUT, SOURCE, TARGET

SHARED = "shared"  # the one input table, which the twin has no name for


@dataclass(frozen=True)
class Layout:
    """What a group of classes calls our settings and the twin's tensors."""

    keys: Mapping[str, str]  # a setting → its keys in config.json
    tables: Mapping[str, str]
    scope: str  # the name of a stack, and of its layers
    layers: str
    modules: Mapping[str, str]


_PROJECTIONS = {"query": "q", "key": "k", "value": "v"}


def _attention(ours: str, theirs: str, suffix: str, output: str) -> dict[str, str]:
    names = _PROJECTIONS | {"output": output}
    return {f"{ours}_attention.{part}": f"{theirs}.{name}{suffix}" for part, name in names.items()}


BART = Layout(
    keys={
        "embed_dim": "d_model",
        "num_layers": "encoder_layers",
        "num_decoder_layers": "decoder_layers",
        "num_heads": "encoder_attention_heads decoder_attention_heads",
        "ff_dim": "encoder_ffn_dim decoder_ffn_dim",
        "dropout": "dropout",
        "inner_dropout": "attention_dropout activation_dropout",
        "max_length": "max_position_embeddings",
        "scale_embeddings": "scale_embedding",
        "tie_embeddings": "tie_word_embeddings",
    },
    tables={
        SHARED: "model.shared.weight",
        SOURCE: "model.encoder.embed_tokens.weight",
        TARGET: "model.decoder.embed_tokens.weight",
        OUTPUT: "lm_head.weight",
        BIAS: "final_logits_bias",
    },
    scope="model.",
    layers="layers",
    modules={
        "positions.table": "embed_positions",
        "positions.norm": "layernorm_embedding",
        "norm": "layer_norm",
        **_attention("self", "self_attn", "_proj", "out"),
        "self_residual.norm": "self_attn_layer_norm",
        **_attention("cross", "encoder_attn", "_proj", "out"),
        "cross_residual.norm": "encoder_attn_layer_norm",
        "feed_forward.expand": "fc1",
        "feed_forward.contract": "fc2",
        "feed_residual.norm": "final_layer_norm",
    },
)

T5 = Layout(
    keys={
        "embed_dim": "d_model",
        "num_layers": "num_layers",
        "num_decoder_layers": "num_decoder_layers",
        "num_heads": "num_heads",
        "head_size": "d_kv",
        "ff_dim": "d_ff",
        "dropout": "dropout_rate",
        "max_length": "n_positions",
        "norm_eps": "layer_norm_epsilon",
        "relative_buckets": "relative_attention_num_buckets",
        "relative_distance": "relative_attention_max_distance",
        "tie_embeddings": "tie_word_embeddings",
    },
    tables={
        SHARED: "shared.weight",
        SOURCE: "encoder.embed_tokens.weight",
        TARGET: "decoder.embed_tokens.weight",
        OUTPUT: "lm_head.weight",
    },
    scope="",
    layers="block",
    # {last} numbers a layer's last sublayer, and {second} is _1 beside a gate.
    modules={
        "relative.table": "block.0.layer.0.SelfAttention.relative_attention_bias",
        "norm": "final_layer_norm",
        **_attention("self", "layer.0.SelfAttention", "", "o"),
        "self_residual.norm": "layer.0.layer_norm",
        **_attention("cross", "layer.1.EncDecAttention", "", "o"),
        "cross_residual.norm": "layer.1.layer_norm",
        "feed_forward.gate": "layer.{last}.DenseReluDense.wi_0",
        "feed_forward.expand": "layer.{last}.DenseReluDense.wi{second}",
        "feed_forward.contract": "layer.{last}.DenseReluDense.wo",
        "feed_residual.norm": "layer.{last}.layer_norm",
    },
)


@dataclass(frozen=True)
class Family:
    """One class of transformers. Its stacks end in a norm if it is pre-norm."""

    model_type: str
    architecture: str
    fixed: Mapping[str, Any]  # the settings that it always has
    layout: Layout = field(default=BART, repr=False)
    position_offset: int = 0  # unused rows at the top of each position table
    own_sinusoids: bool = False  # all sines, then all cosines, unless the file has other tables
    translates: bool = False  # whether its published models are translators
    # Marian's converter once saved a random output layer beside a config that ties it. Flan-T5's
    # config also says that it is tied, but there the saved layer is the trained one.
    may_have_junk_head: bool = False


def _norms(pre_norm: bool, embed_norm: bool, **others: Any) -> dict[str, Any]:
    return {"pre_norm": pre_norm, "embed_norm": embed_norm, **others}


_MARIAN: dict[str, Any] = {"own_sinusoids": True, "translates": True, "may_have_junk_head": True}
_M2M100 = _norms(True, False, positions="fairseq", output_bias=False)
_T5 = _norms(True, False, positions="relative", output_bias=False, norm="rms", bias=False)

# An export uses the first class that fits its model.
FAMILIES = (
    Family("pegasus", "PegasusForConditionalGeneration", _norms(True, False), own_sinusoids=True),
    Family("mbart", "MBartForConditionalGeneration", _norms(True, True), BART, 2, translates=True),
    Family("marian", "MarianMTModel", _norms(False, False), **_MARIAN),
    Family("bart", "BartForConditionalGeneration", _norms(False, True), BART, 2),
    Family("m2m_100", "M2M100ForConditionalGeneration", _M2M100, translates=True),
    Family("t5", "T5ForConditionalGeneration", _T5, T5),
    Family("mt5", "MT5ForConditionalGeneration", _T5, T5),
)

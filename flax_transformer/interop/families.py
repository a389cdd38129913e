"""The classes of transformers that can hold our model: their settings, and a table of weights."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from flax_transformer.config import ModelConfig
from flax_transformer.errors import InputError
from flax_transformer.interop import explicit
from flax_transformer.interop.classic import novel_settings
from flax_transformer.interop.explicit import BIAS, OUTPUT, POSITIONS, SOURCE, TARGET

ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_tanh": "gelu_new", "silu": "silu"}


class Layout(NamedTuple):
    """What a group of classes calls our settings and the twin's tensors."""

    keys: Mapping[str, str]  # a setting → its keys in config.json
    scope: str  # what the names of the stacks and input tables begin with
    layers: str
    modules: Mapping[str, str]


def _attention(ours: str, theirs: str, names: str) -> dict[str, str]:
    parts = zip(("query", "key", "value", "output"), names.split(), strict=True)
    return {f"{ours}_attention.{part}": f"{theirs}.{name}" for part, name in parts}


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
    scope="model.",
    layers="layers",
    modules={
        "positions.table": "embed_positions",
        "positions.norm": "layernorm_embedding",
        "norm": "layer_norm",
        **_attention("self", "self_attn", "q_proj k_proj v_proj out_proj"),
        "self_residual.norm": "self_attn_layer_norm",
        **_attention("cross", "encoder_attn", "q_proj k_proj v_proj out_proj"),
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
    scope="",
    layers="block",
    # {last} numbers a layer's last sublayer, and {second} is _1 beside a gate.
    modules={
        "relative.table": "block.0.layer.0.SelfAttention.relative_attention_bias",
        "norm": "final_layer_norm",
        **_attention("self", "layer.0.SelfAttention", "q k v o"),
        "self_residual.norm": "layer.0.layer_norm",
        **_attention("cross", "layer.1.EncDecAttention", "q k v o"),
        "cross_residual.norm": "layer.1.layer_norm",
        "feed_forward.gate": "layer.{last}.DenseReluDense.wi_0",
        "feed_forward.expand": "layer.{last}.DenseReluDense.wi{second}",
        "feed_forward.contract": "layer.{last}.DenseReluDense.wo",
        "feed_residual.norm": "layer.{last}.layer_norm",
    },
)


class Family(NamedTuple):
    """One class of transformers. Its stacks end in a norm if it is pre-norm."""

    model_type: str
    architecture: str
    fixed: Mapping[str, Any]  # the settings that it always has
    layout: Layout = BART
    position_offset: int = 0  # unused rows at the top of each position table
    own_sinusoids: bool = False  # all sines, then all cosines, unless the file has other tables


def _form(pre_norm: bool, embed_norm: bool, **others: Any) -> dict[str, Any]:
    return {"pre_norm": pre_norm, "embed_norm": embed_norm, **others}


_M2M100 = _form(True, False, positions="fairseq", output_bias=False)
_T5 = _form(True, False, positions="relative", output_bias=False, norm="rms", bias=False)

# An export uses the first class that fits its model.
FAMILIES = (
    Family("pegasus", "PegasusForConditionalGeneration", _form(True, False), own_sinusoids=True),
    Family("mbart", "MBartForConditionalGeneration", _form(True, True), position_offset=2),
    Family("marian", "MarianMTModel", _form(False, False), own_sinusoids=True),
    Family("bart", "BartForConditionalGeneration", _form(False, True), position_offset=2),
    Family("m2m_100", "M2M100ForConditionalGeneration", _M2M100),
    Family("t5", "T5ForConditionalGeneration", _T5, T5),
    Family("mt5", "MT5ForConditionalGeneration", _T5, T5),
)


def family_of(config: ModelConfig) -> Family:
    """The class that computes what `config` describes, or an error that names the obstacle."""

    def obstacles(family: Family) -> str:
        free = dict.fromkeys([*family.layout.keys, *(["gated"] if family.layout is T5 else [])])
        fixed = {name: [value] for name, value in family.fixed.items()}
        return novel_settings(config, {"activation": ACTIVATIONS, **free, **fixed})

    # The positions choose the group of classes, and the norms the class.
    own_positions = [it for it in FAMILIES if it.fixed.get("positions") == config.positions]
    family = min(own_positions or FAMILIES, key=lambda it: obstacles(it).count("="))
    if obstacle := obstacles(family):
        obstacle += f" beside positions = {config.positions!r}" if own_positions else ""
    elif config.has_final_norm != config.pre_norm:
        obstacle = f"pre_norm = {config.pre_norm} with final_norm = {config.final_norm}".lower()
    elif config.src_vocab_size != config.tgt_vocab_size and family.model_type != "marian":
        obstacle = "src_vocab_size unequal to tgt_vocab_size with pre_norm or embed_norm"
    else:
        return family
    raise InputError(f"export --to transformers cannot express {obstacle}; use --to torch")


class Weight(NamedTuple):
    """A tensor in transformers: ours times `factor`, below `offset` unused rows."""

    name: str
    factor: float = 1.0
    offset: int = 0

    def exported(self, tensor: np.ndarray) -> np.ndarray:
        tensor = np.pad(tensor, [(self.offset, 0), (0, 0)]) if self.offset else tensor
        return tensor if self.factor == 1 else tensor * self.factor

    def imported(self, tensor: np.ndarray) -> np.ndarray:
        return tensor[self.offset :] if self.factor == 1 else tensor / self.factor


def weight_table(config: ModelConfig, scales_output: bool) -> dict[str, Weight]:
    """Each tensor of the explicit form that the class stores, but for the output's bias.

    A T5 that `scales_output` divides its decoder's output by √width, as T5 1.0 does.
    """
    family = family_of(config)
    layout = family.layout
    names = {
        SOURCE: f"{layout.scope}encoder.embed_tokens.weight",
        TARGET: f"{layout.scope}decoder.embed_tokens.weight",
        OUTPUT: "lm_head.weight",
    }
    implied = POSITIONS if "positions" in family.fixed else ()
    for name in explicit.names(config) - {*names, *implied, BIAS}:
        scope, module, leaf = explicit.split_name(name, layout.modules, "transformers")
        last, second = 2 if scope.startswith("decoder") else 1, "_1" if config.gated else ""
        module = layout.modules[module].format(last=last, second=second)
        names[name] = f"{layout.scope}{scope.replace('layers', layout.layers)}.{module}.{leaf}"

    factors = {}
    if layout is T5:  # which scales neither its inputs nor its attention's scores
        root = math.sqrt(config.embed_dim)
        inputs = root if config.scale_embeddings else 1.0
        output = inputs if config.tie_embeddings else 1.0
        factors = {name: config.head_width**-0.5 for name in names if ".query." in name}
        factors |= {SOURCE: inputs, TARGET: inputs, OUTPUT: output}
        factors["decoder.norm.weight"] = (root if scales_output else 1.0) / output
    offsets = dict.fromkeys(POSITIONS, family.position_offset)
    return {it: Weight(names[it], factors.get(it, 1.0), offsets.get(it, 0)) for it in names}

"""A folder that CTranslate2 loads. translator/ctranslate2.py translates with it."""

import struct
from collections import defaultdict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from flax_transformer.config import BANNED_LOGIT, BEAM, ModelConfig
from flax_transformer.data.json_objects import read_json, write_json
from flax_transformer.data.tokenizing.loading import load_tokenizer
from flax_transformer.errors import InputError, note, warn
from flax_transformer.interop import explicit
from flax_transformer.interop.classic import novel_settings
from flax_transformer.interop.explicit import BIAS, OUTPUT, POSITIONS, SOURCE, TARGET, Tensors
from flax_transformer.interop.folders import OWN_SETTINGS, own_settings
from flax_transformer.interop.self_check import TOLERANCE, Copy, Ids
from flax_transformer.runs import SavedModel

INT8_TOLERANCE = 0.1
# CTranslate2 reads 1,024 tokens by default, and fails at a position that its table lacks.
LEAST_SINUSOIDS = 1024
TRUE_BIASES = "flax_transformer_banned_biases"  # which the bans replace, and an import restores
OPTIONS = "translate_options.json"  # the engine keeps no search settings with a model

_ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "gelu_tanh": "GELUTanh", "silu": "SWISH"}

# What the engine has beyond the classic settings.
_CHOICES = {
    "positions": ("sinusoidal", "learned", "fairseq", "relative"),
    "activation": _ACTIVATIONS,
    "norm": ("layer", "rms"),
    **dict.fromkeys(["gated", "bias", "head_size", "norm_eps"]),
    **dict.fromkeys(["relative_buckets", "relative_distance"]),
}

_TOP_LEVEL = {
    SOURCE: "encoder/embeddings_0/weight",
    TARGET: "decoder/embeddings/weight",
    OUTPUT: "decoder/projection/weight",
    BIAS: "decoder/projection/bias",
    POSITIONS[0]: "encoder/position_encodings/encodings",
    POSITIONS[1]: "decoder/position_encodings/encodings",
}

# Modules with the same place are stacked into one matrix: query, key, value.
_MODULES = {
    "positions.norm": "layernorm_embedding",
    "norm": "layer_norm",
    "self_attention.query": "self_attention/linear_0",
    "self_attention.key": "self_attention/linear_0",
    "self_attention.value": "self_attention/linear_0",
    "self_attention.output": "self_attention/linear_1",
    "self_residual.norm": "self_attention/layer_norm",
    "cross_attention.query": "attention/linear_0",
    "cross_attention.key": "attention/linear_1",
    "cross_attention.value": "attention/linear_1",
    "cross_attention.output": "attention/linear_2",
    "cross_residual.norm": "attention/layer_norm",
    "feed_forward.gate": "ffn/linear_0",
    "feed_forward.expand": "ffn/linear_0",
    "feed_forward.contract": "ffn/linear_1",
    "feed_residual.norm": "ffn/layer_norm",
}


def check_fits(config: ModelConfig) -> None:
    if novel := novel_settings(config, _CHOICES):
        raise InputError(f"export --to ctranslate2 cannot express {novel}; use --to torch")


def write(saved: SavedModel, folder: Path, quantization: str = "float32") -> None:
    from ctranslate2.specs.model_spec import index_spec

    config, search = saved.config, saved.search
    check_fits(config)
    tensors, banned = explicit.to_explicit(config, saved.params), search.banned_ids(config)
    true_biases = tensors[BIAS][banned].tolist()
    tensors[BIAS][banned] = BANNED_LOGIT  # so that no caller has to ban them
    tensors |= explicit.fixed_positions(config, max(config.max_length, LEAST_SINUSOIDS))
    rows = _output_rows(config)
    tensors |= {name: tensors[name][:rows] for name in (TARGET, OUTPUT, BIAS)}
    spec = _empty_spec(config)
    for place, names in _table(config).items():
        scope, _, attribute = place.rpartition("/")
        layer = index_spec(spec, scope)
        if quantization == "int8" and attribute == "weight":
            layer.weight, layer.weight_scale = _quantized([tensors[name] for name in names])
        else:
            setattr(layer, attribute, np.concatenate([tensors[name] for name in names]))

    source_tokens, target_tokens = _token_names(saved)
    spec.register_source_vocabulary(source_tokens)
    spec.register_target_vocabulary(target_tokens)
    spec.config.bos_token = spec.config.decoder_start_token = target_tokens[config.start_id]
    spec.config.eos_token = target_tokens[config.eos_id]
    if spec.config.unk_token not in target_tokens:
        spec.config.unk_token = target_tokens[config.pad_id]
    spec.config.layer_norm_epsilon = config.norm_eps
    spec.config.add_attribute(OWN_SETTINGS, saved.settings.table())
    spec.config.add_attribute(TRUE_BIASES, true_biases)
    spec.validate()
    spec.optimize()  # stores a tied table once
    spec.save(str(folder))
    options = {
        "beam_size": BEAM,
        "length_penalty": search.length_penalty,
        "no_repeat_ngram_size": search.no_repeat_ngram or 0,
        "min_decoding_length": 0,
        "max_decoding_length": search.greedy_limit(config),
        "max_input_length": config.max_length,
    }
    write_json(folder / OPTIONS, options)
    if search.forced_first_id is not None:
        prefix = [target_tokens[search.forced_first_id]]
        note(f"if you call CTranslate2 yourself, give each sentence a target_prefix of {prefix}")


def open_copy(folder: Path, saved: SavedModel, quantization: str) -> Copy:
    import ctranslate2

    translator = ctranslate2.Translator(str(folder), intra_threads=1)
    source_tokens, target_tokens = _token_names(saved)
    id_of = {token: index for index, token in enumerate(target_tokens)}
    first, options = saved.search.forced_first_id, read_json(folder / OPTIONS)

    def greedy(source: Ids, limit: int) -> Ids:
        (result,) = translator.translate_batch(
            [[source_tokens[each] for each in source]],
            target_prefix=None if first is None else [[target_tokens[first]]],
            return_end_token=True,
            **options | {"beam_size": 1, "max_decoding_length": limit},
        )
        return [id_of[token] for token in result.hypotheses[0]]

    def log_probs(source: Ids, labels: Ids) -> np.ndarray:
        (result,) = translator.score_batch(
            [[source_tokens[each] for each in source]],
            [[target_tokens[each] for each in labels[:-1]]],  # it adds the end token itself
        )
        is_finished = labels[-1] == saved.config.eos_id
        return np.array(result.log_probs if is_finished else result.log_probs[:-1])

    return Copy(
        f"CTranslate2 ({quantization})",
        log_probs=log_probs,
        greedy=greedy,
        tolerance=INT8_TOLERANCE if quantization == "int8" else TOLERANCE,
    )


def read(folder: Path) -> SavedModel:
    settings = read_json(folder / "config.json")
    if not {OWN_SETTINGS, TRUE_BIASES} <= settings.keys():
        raise InputError(
            f"{folder} is a CTranslate2 model that `export` did not write; "
            "import the checkpoint that it was converted from"
        )
    own = own_settings(settings[OWN_SETTINGS], folder)
    config, path = own.model, folder / "model.bin"
    try:
        with path.open("rb") as file:
            variables = _read_variables(file)
        tensors: Tensors = {}
        for place, names in _table(config).items():
            tensors |= zip(names, np.split(variables.pop(place), len(names)), strict=True)
        if config.shares_source_embedding:  # the target's copy may lack the last rows
            tensors[TARGET] = tensors[SOURCE]
        tensors[BIAS] = tensors[BIAS].copy()
        tensors[BIAS][own.search.banned_ids(config)] = settings[TRUE_BIASES]
    except (struct.error, ValueError, LookupError) as error:
        raise InputError(f"{path} is damaged ({error!r}); export it again") from error
    if extra := [place for place, value in variables.items() if value.ndim]:
        raise InputError(f"{path} holds {extra[0]}, which its settings do not; export it again")
    return SavedModel.of(own, explicit.from_explicit(config, tensors), load_tokenizer(folder))


def _output_rows(config: ModelConfig) -> int:
    """How many tokens the export scores at each step.

    Leaving out those that only sources hold saves time. It loses no weight if the source's table
    has the same rows; otherwise they stay, and a bias bans them.
    """
    is_lossless = config.tie_embeddings and config.shares_source_embedding
    return config.num_outputs if is_lossless and not config.output_bias else config.tgt_vocab_size


def _quantized(matrices: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The stacked matrices as int8, and the scale of each row.

    On x86 processors without VNNI, the engine adds two neighbouring products in 16 bits. An input
    can reach 255, so the sum overflows if the two weights add up to more than 128. Each row is
    scaled to avoid that, but never rounded more coarsely than one scale for the matrix would be.
    """
    scales = []
    for matrix in matrices:
        pairs = np.abs(matrix[:, 1:] + matrix[:, :-1]).max(axis=1, initial=0)
        peaks = np.maximum(pairs, np.abs(matrix).max(axis=1)).clip(max=np.abs(matrix).max())
        scales.append(127 / np.where(peaks > 0, peaks, 127))
    scale = np.concatenate(scales).astype(np.float32)
    return np.rint(np.concatenate(matrices) * scale[:, None]).astype(np.int8), scale


def _table(config: ModelConfig) -> dict[str, list[str]]:
    """Each of CTranslate2's variables, and the twin's names for the tensors that it stacks."""
    modules = _MODULES | ({"feed_forward.expand": "ffn/linear_0_noact"} if config.gated else {})
    table = defaultdict(list)
    for name in sorted(explicit.names(config), key=lambda name: (".query." not in name, name)):
        if name in _TOP_LEVEL:
            table[_TOP_LEVEL[name]].append(name)
            continue
        scope, module, leaf = explicit.split_name(name, [*modules, "relative.table"], "CTranslate2")
        if module == "relative.table":  # each layer has its own copy
            for layer in range(config.num_layers if scope == "encoder" else config.decoder_layers):
                table[f"{scope}/layer_{layer}/self_attention/relative_attention_bias"].append(name)
            continue
        if module.endswith("norm"):
            leaf = "gamma" if leaf == "weight" else "beta"
        table[f"{scope.replace('.layers.', '/layer_')}/{modules[module]}/{leaf}"].append(name)
    return table


def _empty_spec(config: ModelConfig) -> Any:
    from ctranslate2 import specs

    shared = {
        "num_heads": config.num_heads,
        "activation": specs.Activation[_ACTIVATIONS[config.activation]],
        "layernorm_embedding": config.embed_norm,
        "no_final_norm": not config.has_final_norm,
        "relative_attention_bias": config.positions == "relative",
        "ffn_glu": config.gated,
        "rms_norm": config.norm == "rms",
        "head_dim": config.head_size,
    }
    encoder = specs.TransformerEncoderSpec(config.num_layers, **shared)
    decoder = specs.TransformerDecoderSpec(config.decoder_layers, **shared)
    for stack in (encoder, decoder):
        # Set afterwards: the constructors give post-norm no final norm, though the engine runs one.
        stack.pre_norm = config.pre_norm
        stack.scale_embeddings = config.scale_embeddings
        for layer in stack.layer if config.positions == "relative" else ():
            distance = np.int32(config.relative_distance)
            layer.self_attention.relative_attention_max_distance = distance
    return specs.TransformerSpec(encoder, decoder)


def _token_names(saved: SavedModel) -> tuple[list[str], list[str]]:
    """A name for each row of the source and target embeddings: CTranslate2 takes no ids."""

    def names(target: bool, rows: int) -> list[str]:
        tokens = {index: token for token, index in saved.tokenizer.vocabulary(target).items()}
        return [tokens.get(index, f"<unused {index}>") for index in range(rows)]

    return names(False, saved.config.src_vocab_size), names(True, _output_rows(saved.config))


def _read_variables(file: BinaryIO) -> Tensors:
    """model.bin, for which CTranslate2 has no reader in Python: a header, variables, aliases."""

    def number(kind: str) -> int:
        return struct.unpack(kind, file.read(struct.calcsize(kind)))[0]

    def text() -> str:
        return file.read(number("H"))[:-1].decode()

    _version, _spec_name, _revision = number("I"), text(), number("I")
    variables = {}
    for _ in range(number("I")):
        name, shape = text(), [number("I") for _ in range(number("B"))]
        dtype = ("float32", "int8", "int16", "int32")[number("B")]
        variables[name] = np.frombuffer(file.read(number("I")), dtype).reshape(shape)
    aliases = [(text(), text()) for _ in range(number("I"))]
    variables |= {alias: variables[name] for alias, name in aliases}
    quantized = [name for name in variables if f"{name}_scale" in variables]
    for name in quantized:
        variables[name] = variables[name] / variables.pop(f"{name}_scale")[:, None]
    if quantized:
        warn("this export is int8, so the run gets rounded weights, not the original ones")
    return variables

"""Read a checkpoint of one of transformers' encoder-decoder classes."""

from copy import deepcopy
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from flax_transformer.config import BANNED_LOGIT, ModelConfig, SavedConfig, SearchConfig, TextConfig
from flax_transformer.data.json_objects import read_json
from flax_transformer.data.readers.labels import label_of
from flax_transformer.data.tokenizing.tokenizer import Tokenizer
from flax_transformer.errors import InputError, note
from flax_transformer.interop import explicit
from flax_transformer.interop.checkpoint import own_config, read_tensors
from flax_transformer.interop.explicit import BIAS, OUTPUT, POSITIONS, SOURCE, TARGET, Tensors
from flax_transformer.interop.families import FAMILIES, SHARED, T5
from flax_transformer.interop.self_check import Copy
from flax_transformer.interop.stock import (
    ACTIVATIONS,
    OWN_SETTINGS,
    quietly,
    stock_logits,
    stock_names,
    stock_settings,
    t5_factors,
)
from flax_transformer.interop.to_transformers import generation_settings
from flax_transformer.model.weights import check_shapes
from flax_transformer.runs import SavedModel

SYNONYMS = {"gelu_python": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "swish": "silu"}
OUR_ACTIVATIONS = {theirs: ours for ours, theirs in ACTIVATIONS.items()} | SYNONYMS
T5_LENGTH = 512  # the length that T5 was trained on, which some config.json files leave out
# Tensors that fairseq and the first T5 in transformers saved, and that no model reads.
UNUSED = (
    "coder.version",
    "embed_positions.weights",
    "EncDecAttention.relative_attention_bias.weight",
)

# Generation settings that a run does not keep, with the value at which each does nothing.
NOT_KEPT = {
    **dict.fromkeys(["num_beams", "length_penalty", "repetition_penalty"], 1),
    **dict.fromkeys(["min_length", "min_new_tokens", "no_repeat_ngram_size"], 0),
    "do_sample": False,
    "forced_eos_token_id": None,
}


class Checkpoint:
    """A folder's settings. `stock` has the class's default for each one that they leave out."""

    def __init__(self, folder: Path) -> None:
        import transformers

        self.folder, self.settings = folder, read_json(folder / "config.json")
        kind, families = self.settings.get("model_type"), {it.model_type: it for it in FAMILIES}
        if kind not in [*families]:
            raise InputError(
                f"{folder} has model_type {kind!r}; import takes {', '.join(families)} "
                "and the folders that `export` writes"
            )
        if self.settings.get("quantization_config"):
            raise InputError(f"{folder} is quantized; import the checkpoint that it was made from")
        self.family = families[str(kind)]
        self.model_class = getattr(transformers, self.family.architecture)
        try:
            with quietly():
                self.stock = self.model_class.config_class.from_dict(deepcopy(self.settings))
        except Exception as error:  # the validators of the config classes have their own kinds
            reason = " ".join(str(error).split())
            raise InputError(f"{folder / 'config.json'} is not valid: {reason}; mend it") from error
        self.ignores_head = self.family.may_have_junk_head and self.stock.tie_word_embeddings
        self.separate = not getattr(self.stock, "share_encoder_decoder_embeddings", True)
        path = folder / "generation_config.json"  # older checkpoints keep these in config.json
        self.generation = read_json(path) if path.exists() else self.settings


def read_config(checkpoint: Checkpoint) -> SavedConfig:
    """The architecture, as far as the checkpoint's settings tell it; its tensors tell the rest."""
    folder, stock, generation = checkpoint.folder, checkpoint.stock, checkpoint.generation
    family, settings = checkpoint.family, dict(checkpoint.family.fixed)
    for name, keys in family.layout.keys.items():
        found = {key: getattr(stock, key, T5_LENGTH) for key in keys.split()}
        if len({*found.values()}) > 1 and name != "inner_dropout":
            both = " but ".join(f"{key} {value}" for key, value in found.items())
            raise InputError(
                f"{folder} has {both}; only a model where they are equal can be imported"
            )
        settings[name] = max(found.values())
    key = "dense_act_fn" if family.layout is T5 else "activation_function"
    if (activation := getattr(stock, key)) not in OUR_ACTIVATIONS:
        raise InputError(
            f"{folder} has {key} {activation!r}; "
            f"only these can be imported: {', '.join(OUR_ACTIVATIONS)}"
        )

    def token(name: str, otherwise: int | None = None) -> int:
        given = generation.get(name), getattr(stock, name, None), otherwise
        value = next((each for each in given if each is not None), None)
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not isinstance(value, int):
            raise InputError(f"{folder} gives {name} as {value}; set one id in its config.json")
        return value

    about = read_json(path) if (path := folder / "tokenizer_config.json").exists() else {}
    languages = [
        label_of(str(about.get(f"{it}_lang") or "")).language for it in ("source", "target")
    ]
    forced = generation.get("forced_bos_token_id")
    if forced is None and generation.get("force_bos_token_to_be_generated"):
        forced = token("bos_token_id")
    # The published mBART names no start token, since that is the target's language.
    start = {"mbart": stock.eos_token_id, "t5": stock.pad_token_id}.get(family.model_type)
    model = ModelConfig(
        **settings,
        src_vocab_size=stock.vocab_size,
        tgt_vocab_size=stock.decoder_vocab_size if checkpoint.separate else stock.vocab_size,
        activation=OUR_ACTIVATIONS[activation],  # type: ignore[arg-type]
        gated=getattr(stock, "is_gated_act", False),
        pad_id=token("pad_token_id"),
        start_id=token("decoder_start_token_id", start),
        eos_id=token("eos_token_id"),
    )
    search = SearchConfig(
        forced_first_id=forced,
        # Marian's converter adds a <pad> with logit 0, which would take from the real tokens.
        renormalize=bool(generation.get("renormalize_logits")) or family.model_type == "marian",
    )
    pair = "{}:{}".format(*languages) if all(languages) else None
    return SavedConfig(model, search, TextConfig(language_pair=pair, translates=family.translates))


def read(checkpoint: Checkpoint, settings: SavedConfig, tokenizer: Tokenizer) -> SavedModel:
    config = settings.model
    tensors = _explicit_tensors(checkpoint, config)
    if "positions" not in checkpoint.family.fixed:
        config, tensors = _with_positions_found(config, tensors)
    same_inputs = np.array_equal(tensors[SOURCE], tensors[TARGET])
    tied = config.tie_embeddings and np.array_equal(tensors[OUTPUT], tensors[TARGET])
    if config.shares_source_embedding and not same_inputs:
        tied = False
    config = replace(
        config,
        tie_embeddings=tied,
        share_inputs=same_inputs and not tied and checkpoint.family.layout is T5,
        output_bias=bool(tensors[BIAS].any()),
    )
    settings = _as_exported(checkpoint, settings._replace(model=config), tensors[BIAS])
    config = settings.model
    if checkpoint.family.layout is T5:
        factors = t5_factors(config, getattr(checkpoint.stock, "scale_decoder_outputs", False))
        tensors |= {name: tensors[name] / factor for name, factor in factors.items()}
    _report_generation(checkpoint.generation, generation_settings(config, settings.search))
    return SavedModel.of(settings, explicit.from_explicit(config, tensors), tokenizer)


def open_original(checkpoint: Checkpoint) -> Copy:
    """The checkpoint as transformers runs it. It is loaded late, to keep the peak of memory low."""
    import torch

    @cache
    def load() -> Any:
        with quietly():
            # We name the class and the attention, since config.json could name code to run.
            model, loading = checkpoint.model_class.from_pretrained(
                checkpoint.folder,
                config=checkpoint.stock,
                attn_implementation="eager",
                dtype=torch.float32,
                weights_only=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        # transformers 4 shared the input tables even when untied, and stored them once.
        tables = checkpoint.family.layout.tables
        for name in {tables[SOURCE], tables[TARGET]} & set(loading["missing_keys"]):
            model.get_parameter(name).data = model.get_parameter(tables[SHARED]).data
        if checkpoint.ignores_head:  # transformers 5 would use it, and so agree with a wrong import
            model.lm_head.weight = model.get_parameter(tables[TARGET])
        return model

    return Copy(
        f"transformers' {checkpoint.family.architecture}",
        logits=lambda *ids: stock_logits(load(), *ids),
        suppressed=checkpoint.generation.get("suppress_tokens") or (),
    )


def _with_positions_found(config: ModelConfig, tensors: Tensors) -> tuple[ModelConfig, Tensors]:
    """Stored tables are learned ones, unless they hold our sinusoids in either order."""
    halves = explicit.sines_first(config.embed_dim)
    table = explicit.fixed_positions(config, config.max_length)[POSITIONS[0]]

    def positions_are(table: np.ndarray) -> bool:
        return all(np.allclose(tensors[name], table, rtol=0, atol=1e-6) for name in POSITIONS)

    if positions_are(table[:, halves]):
        tensors = explicit.reorder_features(tensors, np.argsort(halves))
    return replace(config, positions="sinusoidal" if positions_are(table) else "learned"), tensors


def _report_generation(theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    left = [
        f"{name}={theirs[name]}"
        for name, neutral in NOT_KEPT.items()
        if theirs.get(name) not in (None, neutral, ours.get(name))
    ]
    if left:
        note(f"generation settings that the run does not keep: {', '.join(left)}")


def _explicit_tensors(checkpoint: Checkpoint, config: ModelConfig) -> Tensors:
    folder, family, names = checkpoint.folder, checkpoint.family, stock_names(config)
    tables, scope = family.layout.tables, family.layout.scope
    stored = {
        # A file saved from the bare model, without the output layer, lacks the prefix.
        scope + name if name.startswith(("encoder.", "decoder.", "shared.")) else name: tensor
        for name, tensor in read_tensors(folder).items()
        if not name.endswith(UNUSED)
    }
    # A tied table is stored under any one of its names, or under several.
    sides = [TARGET] if checkpoint.separate else [SHARED, SOURCE, TARGET]
    if config.tie_embeddings:
        sides.append(OUTPUT)
    if present := [stored[tables[side]] for side in sides if tables[side] in stored]:
        stored = {tables[side]: present[0] for side in sides} | stored
        if checkpoint.ignores_head:
            stored[tables[OUTPUT]] = stored[tables[TARGET]]
    stored.pop(tables[SHARED], None)
    no_bias = np.zeros((1, config.tgt_vocab_size), np.float32)
    implied = {BIAS: no_bias}
    if family.own_sinusoids:
        table = explicit.fixed_positions(config, config.max_length)[POSITIONS[0]]
        implied |= dict.fromkeys(POSITIONS, table[:, explicit.sines_first(config.embed_dim)])
    stored = {names[name]: tensor for name, tensor in implied.items() if name in names} | stored

    shapes = explicit.explicit_shapes(config) | {BIAS: no_bias.shape}
    shapes |= dict.fromkeys(
        POSITIONS, (family.position_offset + config.max_length, config.embed_dim)
    )
    check_shapes(stored, {names[name]: shapes[name] for name in names}, f"the weights in {folder}")

    tensors = {name: stored[theirs] for name, theirs in names.items()}
    tensors[BIAS] = tensors.get(BIAS, no_bias)[0]
    offset = family.position_offset
    return tensors | {name: tensors[name][offset:] for name in POSITIONS if name in tensors}


def _as_exported(checkpoint: Checkpoint, found: SavedConfig, bias: np.ndarray) -> SavedConfig:
    """The settings of the run that this was exported from, if they still describe it."""
    if checkpoint.settings.get(OWN_SETTINGS) is None:
        return found
    exported, search, text = own_config(checkpoint.settings[OWN_SETTINGS], checkpoint.folder)
    config = found.model
    if stock_settings(exported) != stock_settings(config):
        return found
    if BIAS not in stock_names(config):  # with no output bias, the search bans the tokens
        suppressed = checkpoint.generation.get("suppress_tokens") or []
        bias = explicit.output_ban(exported) * np.isin(np.arange(len(bias)), suppressed)
    if (bias[exported.num_outputs :] > BANNED_LOGIT / 2).any():  # it may write them again
        exported = replace(exported, output_vocab_size=None)
    exported = replace(
        exported,
        positions=config.positions,
        output_bias=exported.output_bias or bool((bias != explicit.output_ban(exported)).any()),
    )
    return SavedConfig(
        exported, replace(search, forced_first_id=found.search.forced_first_id), text
    )

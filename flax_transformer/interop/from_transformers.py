"""Read a checkpoint of one of transformers' BART-like classes."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from flax_transformer.config import BANNED_LOGIT, BEAM, ModelConfig
from flax_transformer.data.json_objects import read_json
from flax_transformer.data.readers.labels import label_of
from flax_transformer.data.tokenizing.marian import MarianTokenizer
from flax_transformer.data.tokenizing.tokenizer import OUTPUT_SIZE, FastTokenizer, Tokenizer
from flax_transformer.decoding.search import banned_ids
from flax_transformer.errors import InputError, note, warn
from flax_transformer.interop import explicit
from flax_transformer.interop.checkpoint import own_config, read_tensors
from flax_transformer.interop.classic import CHOICES
from flax_transformer.interop.explicit import BIAS, OUTPUT, POSITIONS, SOURCE, TARGET, Tensors
from flax_transformer.interop.self_check import Copy
from flax_transformer.interop.stock import (
    FAMILIES,
    OWN_SETTINGS,
    SHARED,
    family_of,
    quietly,
    stock_logits,
    stock_name,
    stock_settings,
)
from flax_transformer.model.weights import check_shapes
from flax_transformer.runs import SavedModel

ACTIVATIONS = {it: it for it in CHOICES["activation"]} | {"gelu_python": "gelu", "swish": "silu"}

# Generation settings that a run does not keep, with the value at which each does nothing.
NOT_CARRIED: list[tuple[object, str]] = [
    (1, "num_beams num_beam_groups length_penalty repetition_penalty encoder_repetition_penalty"),
    (0, "min_length min_new_tokens no_repeat_ngram_size encoder_no_repeat_ngram_size"),
    (False, "early_stopping do_sample"),
    (None, "max_length max_new_tokens exponential_decay_length_penalty forced_eos_token_id"),
    ([], "bad_words_ids suppress_tokens begin_suppress_tokens sequence_bias"),
]


class Checkpoint:
    """A folder's settings. `stock` has the class's default for each one that they leave out."""

    def __init__(self, folder: Path) -> None:
        import transformers

        self.folder, self.settings = folder, read_json(folder / "config.json")
        kind, families = self.settings.get("model_type"), {it.model_type: it for it in FAMILIES}
        # Published mBART models wrap sentences in language codes, which a run has no place for.
        if kind not in [*families] or (kind == "mbart" and OWN_SETTINGS not in self.settings):
            raise InputError(
                f"{folder} has model_type {kind!r}; import takes BART, Marian, Pegasus "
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
        self.separate = not getattr(self.stock, "share_encoder_decoder_embeddings", True)
        path = folder / "generation_config.json"  # older checkpoints keep these in config.json
        self.generation = read_json(path) if path.exists() else self.settings


def read_config(checkpoint: Checkpoint) -> ModelConfig:
    """The architecture, as far as the checkpoint's settings tell it; its tensors tell the rest."""
    folder, stock, generation = checkpoint.folder, checkpoint.stock, checkpoint.generation
    for size in ("ffn_dim", "attention_heads"):
        encoder, decoder = getattr(stock, f"encoder_{size}"), getattr(stock, f"decoder_{size}")
        if encoder != decoder:
            raise InputError(
                f"{folder} has encoder_{size} {encoder} but decoder_{size} {decoder}; "
                "only a model where they are equal can be imported"
            )
    if stock.activation_function not in ACTIVATIONS:
        raise InputError(
            f"{folder} has activation_function {stock.activation_function!r}; "
            f"only these can be imported: {', '.join(ACTIVATIONS)}"
        )

    def token(name: str) -> int:
        value = getattr(stock, name) if generation.get(name) is None else generation[name]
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
    return ModelConfig(
        src_vocab_size=stock.vocab_size,
        tgt_vocab_size=stock.decoder_vocab_size if checkpoint.separate else stock.vocab_size,
        embed_dim=stock.d_model,
        num_layers=stock.encoder_layers,
        num_decoder_layers=stock.decoder_layers,
        num_heads=stock.encoder_attention_heads,
        ff_dim=stock.encoder_ffn_dim,
        dropout=stock.dropout,
        inner_dropout=max(stock.attention_dropout, stock.activation_dropout),
        pre_norm=checkpoint.family.pre_norm,
        embed_norm=checkpoint.family.embed_norm,
        activation=ACTIVATIONS[stock.activation_function],  # type: ignore[arg-type]
        tie_embeddings=stock.tie_word_embeddings,
        scale_embeddings=bool(stock.scale_embedding),
        max_length=stock.max_position_embeddings,
        pad_id=token("pad_token_id"),
        start_id=token("decoder_start_token_id"),
        eos_id=token("eos_token_id"),
        forced_first_id=forced,
        language_pair="{}:{}".format(*languages) if all(languages) else None,
        translates=checkpoint.family.model_type == "marian",
    )


def read_tokenizer(folder: Path, config: ModelConfig) -> Tokenizer:
    """The checkpoint's own tokenizer, which must fit the model."""
    tokenizer: Tokenizer
    if (folder / "source.spm").exists():
        tokenizer = marian = MarianTokenizer(folder)
        vocabularies = [marian.vocabulary(), marian.vocabulary(target=True)]
        if marian.added_tokens:
            warn(f"the run does not keep the added tokens {', '.join(marian.added_tokens)}")
    else:
        tokenizer, vocabulary = _fast_tokenizer(folder)
        vocabularies = [vocabulary, vocabulary]
    (padding,) = tokenizer.token_bytes([tokenizer.pad_id])
    for target, rows in enumerate([config.src_vocab_size, config.tgt_vocab_size]):
        if (needed := max(vocabularies[target].values(), default=0) + 1) > rows:
            raise InputError(
                f"the tokenizer in {folder} needs {needed} embeddings but the model has {rows}; "
                "put the model's own tokenizer there"
            )
        (token,) = tokenizer.token_bytes([config.pad_id], bool(target))
        if token != padding:
            warn(
                f"pad_token_id {config.pad_id} is the {('source', 'target')[target]} token "
                f"{token.decode(errors='replace')!r}, which the run will treat as padding"
            )
    if tokenizer.encode(["a"], target=True)[0][-1:] != [config.eos_id]:
        raise InputError(
            f"the tokenizer in {folder} does not end a sentence with the model's eos_token_id, "
            f"{config.eos_id}; put the model's own tokenizer there"
        )
    return tokenizer


def read(checkpoint: Checkpoint, config: ModelConfig, tokenizer: Tokenizer) -> SavedModel:
    tensors = _explicit_tensors(checkpoint, config)
    halves = explicit.sines_first(config.embed_dim)
    sinusoids = explicit.sinusoid_table(config.max_length, config.embed_dim)

    def positions_are(table: np.ndarray) -> bool:
        return all(np.allclose(tensors[name], table, rtol=0, atol=1e-6) for name in POSITIONS)

    def is_target_table(name: str) -> bool:
        return np.array_equal(tensors[name], tensors[TARGET])

    if positions_are(sinusoids[:, halves]):
        tensors = explicit.reorder_features(tensors, np.argsort(halves))
    tied = config.tie_embeddings and is_target_table(OUTPUT)
    config = replace(
        config,
        positions="sinusoidal" if positions_are(sinusoids) else "learned",
        tie_embeddings=tied and (is_target_table(SOURCE) or not config.shares_source_embedding),
        output_bias=bool(tensors[BIAS].any()),
    )
    config = _as_exported(checkpoint, config, tensors[BIAS])
    _report_generation(checkpoint.generation, config)
    return SavedModel(config, explicit.from_explicit(config, tensors), tokenizer)


def open_original(checkpoint: Checkpoint) -> Copy:
    """The checkpoint as transformers runs it."""
    import torch

    with quietly():
        # The class and the attention are ours to name: config.json could name code for either.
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
    for name in {stock_name(SOURCE), stock_name(TARGET)} & set(loading["missing_keys"]):
        model.get_parameter(name).data = model.get_parameter(SHARED).data
    return Copy(f"transformers' {type(model).__name__}", logits=partial(stock_logits, model))


def _report_generation(settings: dict[str, Any], config: ModelConfig) -> None:
    ours: dict[str, list] = {
        "max_length": [config.greedy_limit, config.greedy_limit + 1],
        "num_beams": [BEAM],
        "no_repeat_ngram_size": [config.no_repeat_ngram],
        "bad_words_ids": [[[config.pad_id]]],
        "suppress_tokens": [[config.pad_id], banned_ids(config)],
    }
    left = [
        f"{name}={settings[name]}"
        for neutral, names in NOT_CARRIED
        for name in names.split()
        if settings.get(name) not in (None, neutral, *ours.get(name, []))
    ]
    if left:
        note(f"generation settings that the run does not keep: {', '.join(left)}")


def _fast_tokenizer(folder: Path) -> tuple[Tokenizer, dict[str, int]]:
    """The tokenizer, and the tokens that it can find in text."""
    from transformers import AutoTokenizer

    # Given no files, AutoTokenizer makes an empty tokenizer without complaint.
    choices = [["tokenizer.json"], ["vocab.json", "merges.txt"]]
    if not any(all((folder / name).exists() for name in names) for names in choices):
        raise InputError(
            f"{folder} has no tokenizer; add its tokenizer.json, or vocab.json and merges.txt, "
            "or for Marian source.spm, target.spm and vocab.json"
        )
    try:
        with quietly():
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        backend = loaded.backend_tokenizer
    except Exception as error:  # each parser has its own kinds
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"cannot read the tokenizer in {folder}: {reason}; fetch it again"
        ) from error
    named = {role: it for role, it in loaded.special_tokens_map.items() if isinstance(it, str)}
    if missing := sorted({"pad_token", "eos_token"} - named.keys()):
        raise InputError(
            f"the tokenizer in {folder} has no {missing[0]}; name it in tokenizer_config.json"
        )
    specials = {"bos_token": named["pad_token"]} | named
    # A special token may lack a row: bart-large-cnn has none for <mask>.
    unreachable = {
        each.content for each in backend.get_added_tokens_decoder().values() if each.special
    }
    vocabulary = {
        token: id for token, id in backend.get_vocab().items() if token not in unreachable
    }
    return FastTokenizer(backend, specials, loaded.init_kwargs.get(OUTPUT_SIZE)), vocabulary


def _explicit_tensors(checkpoint: Checkpoint, config: ModelConfig) -> Tensors:
    folder, family = checkpoint.folder, family_of(config)
    stored = {
        # A file saved from the bare model, without the output layer, lacks the prefix.
        f"model.{name}" if name.startswith(("encoder.", "decoder.", "shared.")) else name: tensor
        for name, tensor in read_tensors(folder).items()
        if not name.endswith("coder.version")  # left over from fairseq
    }
    # A tied table is stored under any one of its names, or under several.
    tied = [] if checkpoint.separate else [SHARED, stock_name(SOURCE)]
    tied += [stock_name(TARGET)] + [stock_name(OUTPUT)] * config.tie_embeddings
    if present := [stored[name] for name in tied if name in stored]:
        stored = dict.fromkeys(tied, present[0]) | stored
    stored.pop(SHARED, None)
    stored.setdefault(stock_name(BIAS), np.zeros((1, config.tgt_vocab_size), np.float32))
    if family.own_sinusoids:
        table = explicit.sinusoid_table(config.max_length, config.embed_dim)
        for name in POSITIONS:
            stored.setdefault(stock_name(name), table[:, explicit.sines_first(config.embed_dim)])

    shapes = explicit.explicit_shapes(config)
    shapes[BIAS] = (1, config.tgt_vocab_size)
    shapes |= dict.fromkeys(
        POSITIONS, (family.position_offset + config.max_length, config.embed_dim)
    )
    stock_shapes = {stock_name(name): shape for name, shape in shapes.items()}
    check_shapes(stored, stock_shapes, f"the weights in {folder}")

    tensors = {name: stored[stock_name(name)] for name in shapes}
    tensors[BIAS] = tensors[BIAS][0]
    return tensors | {name: tensors[name][family.position_offset :] for name in POSITIONS}


def _as_exported(checkpoint: Checkpoint, config: ModelConfig, bias: np.ndarray) -> ModelConfig:
    """The settings of the run that this was exported from, if they still describe it."""
    if checkpoint.settings.get(OWN_SETTINGS) is None:
        return config
    exported = own_config(checkpoint.settings[OWN_SETTINGS], checkpoint.folder)
    if stock_settings(exported) != stock_settings(config):
        return config
    if (bias[exported.num_outputs :] > BANNED_LOGIT / 2).any():  # the ban was lifted
        exported = replace(exported, output_vocab_size=None)
    return replace(
        exported,
        positions=config.positions,
        forced_first_id=config.forced_first_id,
        output_bias=exported.output_bias or bool((bias != explicit.output_ban(exported)).any()),
    )

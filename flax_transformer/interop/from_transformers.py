"""Read a checkpoint of one of transformers' encoder-decoder classes. None of its code is run."""

import pickle
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from flax_transformer.config import BANNED_LOGIT, ModelConfig, SavedConfig, SearchConfig, TextConfig
from flax_transformer.data.json_objects import read_json
from flax_transformer.data.readers.labels import label_of
from flax_transformer.data.tokenizing.tasks import steered
from flax_transformer.errors import InputError, note
from flax_transformer.interop import explicit, to_transformers
from flax_transformer.interop.explicit import BIAS, OUTPUT, POSITIONS, SOURCE, TARGET, Tensors
from flax_transformer.interop.families import ACTIVATIONS, FAMILIES, T5, weight_table
from flax_transformer.interop.folders import OWN_SETTINGS, own_settings, weights_file
from flax_transformer.interop.self_check import Copy
from flax_transformer.interop.stock_tokenizers import read_tokenizer
from flax_transformer.interop.to_transformers import quietly, stock_logits, stock_settings
from flax_transformer.model.weights import Params
from flax_transformer.runs import SavedModel

SYNONYMS = {"gelu_python": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "swish": "silu"}
OUR_ACTIVATIONS: dict[str, Any] = {theirs: ours for ours, theirs in ACTIVATIONS.items()} | SYNONYMS
TRANSLATORS = ("marian", "mbart", "m2m_100")  # the other families' models may do any job
T5_LENGTH = 512  # the length that T5 was trained on, which some config.json files leave out
# A file may hold or lack these, since no computation reads them by these names.
UNUSED = ("coder.version", "embed_positions.weights", "shared.weight")

# Generation settings that a run does not keep, with the value at which each does nothing.
NOT_KEPT = {
    **dict.fromkeys(["num_beams", "length_penalty", "repetition_penalty"], 1),
    **dict.fromkeys(["min_length", "min_new_tokens", "no_repeat_ngram_size"], 0),
    "do_sample": False,
    "forced_eos_token_id": None,
}


def read(source: str, folder: Path) -> tuple[SavedModel, Copy]:
    """Our model, and the checkpoint as transformers runs it."""
    with quietly():
        checkpoint = Checkpoint(source, folder)
        settings = checkpoint.settings()
        tokenizer = read_tokenizer(folder, settings)
    path = weights_file(source, folder)
    settings, params = _with_weights(checkpoint, path, steered(settings, tokenizer))

    theirs = checkpoint.generation
    ours = to_transformers.generation_settings(settings.model, settings.search)
    if left := [it for it in NOT_KEPT if theirs.get(it) not in (None, NOT_KEPT[it], ours.get(it))]:
        listed = ", ".join(f"{name}={theirs[name]}" for name in left)
        note(f"generation settings that the run does not keep: {listed}")
    load = cache(lambda: checkpoint.load(path))  # again, after ours has run, to save memory
    original = Copy(
        f"transformers' {checkpoint.family.architecture}",
        logits=lambda *ids: stock_logits(load(), settings.model, *ids),
    )
    return SavedModel.of(settings, params, tokenizer), original


class Checkpoint:
    """A folder as transformers reads it. `stock` is its config, with the class's defaults."""

    def __init__(self, source: str, folder: Path) -> None:
        import transformers

        self.source, self.folder, table = source, folder, read_json(folder / "config.json")
        kind, families = str(table.get("model_type")), {it.model_type: it for it in FAMILIES}
        if kind not in families:
            raise InputError(
                f"{source} has model_type {kind!r}; import takes {', '.join(families)} "
                "and the folders that `export` writes"
            )
        if table.get("quantization_config"):
            raise InputError(f"{source} is quantized; import the checkpoint that it was made from")
        path = folder / "generation_config.json"  # older checkpoints keep these in config.json
        self.generation = read_json(path) if path.exists() else dict(table)
        self.family = families[kind]
        self.model_class = getattr(transformers, self.family.architecture)
        try:
            self.stock = self.model_class.config_class.from_dict(table)
        except Exception as error:  # the validators of the config classes have their own kinds
            reason = " ".join(str(error).split())
            raise InputError(f"{folder / 'config.json'} is not valid: {reason}; mend it") from error

    def settings(self) -> SavedConfig:
        """The architecture as far as the settings tell it; the tensors tell the rest."""
        stock, kind, given = self.stock, self.family.model_type, dict(self.family.fixed)
        for name, keys in self.family.layout.keys.items():
            found = {key: getattr(stock, key, T5_LENGTH) for key in keys.split()}
            if len(set(found.values())) > 1 and name != "inner_dropout":
                both = " but ".join(f"{key} {value}" for key, value in found.items())
                raise InputError(f"{self.source} has {both}; import needs them to be equal")
            given[name] = max(found.values())
        key = "dense_act_fn" if self.family.layout is T5 else "activation_function"
        if (activation := getattr(stock, key)) not in OUR_ACTIVATIONS:
            known = ", ".join(OUR_ACTIVATIONS)
            raise InputError(f"{self.source} has {key} {activation!r}; import takes {known}")
        shared = getattr(stock, "share_encoder_decoder_embeddings", True)
        # The published mBART names no start token, since that is the target's language.
        start = {"mbart": stock.eos_token_id, "t5": stock.pad_token_id}.get(kind)
        model = ModelConfig(
            **given,
            src_vocab_size=stock.vocab_size,
            tgt_vocab_size=stock.vocab_size if shared else stock.decoder_vocab_size,
            activation=OUR_ACTIVATIONS[activation],
            gated=getattr(stock, "is_gated_act", False),
            pad_id=self._token("pad_token_id"),
            start_id=self._token("decoder_start_token_id", start),
            eos_id=self._token("eos_token_id"),
        )

        forced = self.generation.get("forced_bos_token_id")
        if forced is None and self.generation.get("force_bos_token_to_be_generated"):
            forced = self._token("bos_token_id")
        # Marian's converter adds a <pad> with logit 0, which would take from the real tokens.
        renormalize = bool(self.generation.get("renormalize_logits")) or kind == "marian"
        search = SearchConfig(forced_first_id=forced, renormalize=renormalize)
        about = read_json(path) if (path := self.folder / "tokenizer_config.json").exists() else {}
        names = about.get("source_lang"), about.get("target_lang")
        codes = [label_of(str(name or "")).language for name in names]
        pair = "{}:{}".format(*codes) if all(codes) else None
        text = TextConfig(language_pair=pair, translates=kind in TRANSLATORS)
        return SavedConfig(model, search, text)

    def _token(self, name: str, otherwise: int | None = None) -> int:
        given = self.generation.get(name), getattr(self.stock, name, None), otherwise
        value = next((each for each in given if each is not None), None)
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if not isinstance(value, int):
            raise InputError(f"{self.source} gives {name} as {value}; set one id in config.json")
        return value

    @quietly()
    def load(self, path: Path) -> Any:
        """The model in float32. `path` is its weights' file, for messages."""
        try:
            # We name the class and the attention, since config.json could name code to run.
            model, loading = self.model_class.from_pretrained(
                self.folder,
                config=self.stock,
                attn_implementation="eager",
                dtype="float32",
                weights_only=True,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        except Exception as error:  # a damaged file fails in many ways, in each reader's own types
            is_unsafe = isinstance(error, pickle.UnpicklingError)
            reason = "it is damaged, or holds more than tensors" if is_unsafe else error
            raise InputError(f"cannot read {path}: {reason}; fetch it again") from error

        faults = dict.fromkeys(loading["unexpected_keys"], "is extra")
        shared = f"{self.family.layout.scope}shared.weight"
        has_shared = shared in model.state_dict() and shared not in loading["missing_keys"]
        for name in loading["missing_keys"]:
            if "embed_tokens" in name and has_shared:  # transformers 4 shared these even if untied
                model.get_parameter(name).data = model.get_parameter(shared).data
            elif not (self.family.own_sinusoids and "embed_positions" in name):
                faults[name] = "is missing"
        listed = [f"{name} {faults[name]}" for name in faults if not name.endswith(UNUSED)]
        for name, found, wanted in loading["mismatched_keys"]:
            listed.append(f"{name} has shape {tuple(found)}, not {tuple(wanted)}")
        if listed:
            first = "; ".join(sorted(listed)[:8])
            raise InputError(f"{path} does not fit its config.json: {first}")

        # Marian's converter once saved a random output layer beside a config that ties it.
        # Flan-T5's config also says that it is tied, but there the saved layer is the trained one.
        if self.family.model_type == "marian" and self.stock.tie_word_embeddings:
            model.lm_head.weight = model.get_decoder().embed_tokens.weight
        return model


def _with_weights(
    checkpoint: Checkpoint, path: Path, found: SavedConfig
) -> tuple[SavedConfig, Params]:
    """The settings, with what only the tensors tell, and our weights."""
    family, config = checkpoint.family, found.model
    stored = {name: tensor.numpy() for name, tensor in checkpoint.load(path).state_dict().items()}
    scales_output = getattr(checkpoint.stock, "scale_decoder_outputs", False)
    table = weight_table(config, scales_output)
    source, target, output = (stored[table[name].name] for name in (SOURCE, TARGET, OUTPUT))
    bias = stored.get("final_logits_bias", np.zeros((1, len(output)), np.float32))[0]

    same_inputs = np.array_equal(source, target)
    inputs_fit = same_inputs or len(source) != len(target)  # tables of two sizes are never shared
    tied = config.tie_embeddings and inputs_fit and np.array_equal(output, target)
    shares = same_inputs and not tied and family.layout is T5
    config = replace(config, tie_embeddings=tied, share_inputs=shares, output_bias=bool(bias.any()))
    settings = _as_exported(checkpoint, found._replace(model=config), bias)

    config, table = settings.model, weight_table(settings.model, scales_output)
    tensors = {name: row.imported(stored[row.name]) for name, row in table.items()} | {BIAS: bias}
    if "positions" not in family.fixed:
        config, tensors = _with_positions_found(config, tensors)
    return settings._replace(model=config), explicit.from_explicit(config, tensors)


def _with_positions_found(config: ModelConfig, tensors: Tensors) -> tuple[ModelConfig, Tensors]:
    """Stored tables are learned ones, unless they hold our sinusoids in either order."""
    config, halves = replace(config, positions="sinusoidal"), explicit.sines_first(config.embed_dim)
    table = explicit.fixed_positions(config, config.max_length)[POSITIONS[0]]

    def positions_are(table: np.ndarray) -> bool:
        return all(np.allclose(tensors[name], table, rtol=0, atol=1e-6) for name in POSITIONS)

    if positions_are(table[:, halves]):
        return config, explicit.reorder_features(tensors, np.argsort(halves))
    return config if positions_are(table) else replace(config, positions="learned"), tensors


def _as_exported(checkpoint: Checkpoint, found: SavedConfig, bias: np.ndarray) -> SavedConfig:
    """The settings of the run that this was exported from, if they still describe it."""
    if not (table := getattr(checkpoint.stock, OWN_SETTINGS, None)):
        return found
    config, search, text = own_settings(table, checkpoint.folder)
    if stock_settings(config) != stock_settings(found.model):
        return found
    is_banned = bias < BANNED_LOGIT / 2
    if no_bias := "output_bias" in checkpoint.family.fixed:  # so the search bans tokens instead
        is_banned[checkpoint.generation.get("suppress_tokens") or []] = True
    if not is_banned[config.num_outputs :].all():  # it may write the sources' tokens again
        config = replace(config, output_vocab_size=None)
    if not no_bias and (bias != explicit.output_ban(config)).any():
        config = replace(config, output_bias=True)
    return SavedConfig(config, replace(search, forced_first_id=found.search.forced_first_id), text)

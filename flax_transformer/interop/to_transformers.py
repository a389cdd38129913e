"""Write a folder that stock `AutoModelForSeq2SeqLM` and `AutoTokenizer` load."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from flax_transformer.config import BANNED_LOGIT, BEAM, ModelConfig, SearchConfig
from flax_transformer.data.json_objects import read_json, write_json
from flax_transformer.errors import warn
from flax_transformer.interop import explicit
from flax_transformer.interop.explicit import BIAS, OUTPUT, SOURCE, TARGET, Tensors
from flax_transformer.interop.families import ACTIVATIONS, T5, family_of, weight_table
from flax_transformer.interop.folders import OWN_SETTINGS, write_tensors
from flax_transformer.interop.self_check import Copy, Ids
from flax_transformer.runs import SavedModel

GATED = {"gelu": "gelu_python", "gelu_tanh": "gelu"}  # T5 reads gated-gelu as the tanh form


def write(saved: SavedModel, folder: Path) -> None:
    config = saved.config
    settings = stock_settings(config) | {OWN_SETTINGS: saved.settings.table()}
    write_json(folder / "config.json", settings)
    write_json(folder / "generation_config.json", generation_settings(config, saved.search))
    write_tensors(folder, _stock_tensors(config, saved.params))
    path = folder / "tokenizer_config.json"
    write_json(path, read_json(path) | {"model_max_length": config.max_length})
    if settings["model_type"] == "marian" and config.positions == "learned":
        warn("Marian's save_pretrained drops learned positions; copy this folder, do not save it")


def stock_settings(config: ModelConfig) -> dict[str, Any]:
    """The content of config.json."""
    family, activation = family_of(config), ACTIVATIONS[config.activation]
    ours = vars(config) | {
        "num_decoder_layers": config.decoder_layers,
        "head_size": config.head_width,
        "ff_dim": config.hidden_dim,
        "inner_dropout": config.inner_rate,
    }
    settings = {
        "model_type": family.model_type,
        "architectures": [family.architecture],
        "is_encoder_decoder": True,
        "dtype": "float32",
        "vocab_size": config.src_vocab_size,
        "bos_token_id": config.start_id,
        **{key: ours[name] for name, keys in family.layout.keys.items() for key in keys.split()},
        **_token_ids(config),
    }
    if family.layout is T5:
        gated = f"gated-{GATED.get(config.activation, activation)}"
        return settings | {"feed_forward_proj": gated if config.gated else activation}
    if family.model_type == "marian":
        settings["decoder_vocab_size"] = config.tgt_vocab_size
        settings["share_encoder_decoder_embeddings"] = config.shares_source_embedding
    return settings | {"activation_function": activation}


def generation_settings(config: ModelConfig, search: SearchConfig) -> dict[str, Any]:
    """The content of generation_config.json, which makes `generate` search as we do."""
    # A class with no output bias must ban in its search the tokens that only sources hold.
    has_bias = "output_bias" not in family_of(config).fixed
    source_only = [] if has_bias else list(range(config.num_outputs, config.tgt_vocab_size))
    return _token_ids(config) | {
        "num_beams": BEAM,
        "length_penalty": search.length_penalty,
        "no_repeat_ngram_size": search.no_repeat_ngram or 0,
        "forced_bos_token_id": search.forced_first_id,
        "suppress_tokens": search.banned_ids(config) + source_only or None,
        "renormalize_logits": search.renormalize or bool(source_only),
        "max_length": search.greedy_limit(config) + 1,  # transformers counts the start token
    }


def _token_ids(config: ModelConfig) -> dict[str, Any]:
    return {
        "pad_token_id": config.pad_id,
        "decoder_start_token_id": config.start_id,
        "eos_token_id": config.eos_id,
        "forced_eos_token_id": None,
    }


def _stock_tensors(config: ModelConfig, params: dict[str, Any]) -> Tensors:
    family, ours = family_of(config), explicit.to_explicit(config, params)
    if family.own_sinusoids and config.positions == "sinusoidal":
        # With the class's own tables, the model survives tools that drop or rebuild them.
        ours = explicit.reorder_features(ours, explicit.sines_first(config.embed_dim))
    table = weight_table(config, scales_output=config.tie_embeddings)
    tied = [OUTPUT] if config.tie_embeddings else []
    tied += [SOURCE, TARGET] if config.shares_source_embedding else []
    tensors = {table[it].name: table[it].exported(ours[it]) for it in table if it not in tied}
    # Only Marian can do without a shared table; untied, the other classes keep one unused.
    if config.shares_source_embedding or family.model_type != "marian":
        tensors[f"{family.layout.scope}shared.weight"] = table[SOURCE].exported(ours[SOURCE])
    if "output_bias" not in family.fixed:
        tensors["final_logits_bias"] = ours[BIAS][None]
    return tensors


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


@quietly()
def open_copy(folder: Path, config: ModelConfig) -> Copy:
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    model = AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    @quietly()
    def greedy(source: Ids, limit: int) -> Ids:
        ids = model.generate(torch.tensor([source]), num_beams=1, max_length=limit + 1)
        return ids[0, 1:].tolist()

    return Copy(
        f"transformers' {type(model).__name__}",
        logits=partial(stock_logits, model, config),
        greedy=greedy,
        encode=partial(tokenizer.encode, verbose=False),
        decode=partial(tokenizer.decode, skip_special_tokens=True),
    )


def stock_logits(model: Any, config: ModelConfig, source: Ids, decoder_input: Ids) -> np.ndarray:
    """The model's logits. A source-only token that its search suppresses counts as banned."""
    import torch

    with torch.no_grad():
        output = model(torch.tensor([source]), decoder_input_ids=torch.tensor([decoder_input]))
    logits, suppressed = output.logits[0].numpy(), model.generation_config.suppress_tokens or []
    logits[:, [id for id in suppressed if id >= config.num_outputs]] = BANNED_LOGIT
    return logits

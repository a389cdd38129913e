"""Write a folder that stock `AutoModelForSeq2SeqLM` and `AutoTokenizer` load."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from flax_transformer.config import BEAM, ModelConfig, SearchConfig
from flax_transformer.data.json_objects import read_json, write_json
from flax_transformer.errors import warn
from flax_transformer.interop import explicit, stock
from flax_transformer.interop.checkpoint import write_tensors
from flax_transformer.interop.explicit import BIAS, OUTPUT, POSITIONS, SOURCE, TARGET, Tensors
from flax_transformer.interop.families import SHARED, T5
from flax_transformer.interop.self_check import Copy, Ids
from flax_transformer.interop.stock import OWN_SETTINGS
from flax_transformer.runs import SavedModel


def write(saved: SavedModel, folder: Path) -> None:
    config = saved.config
    settings = stock.stock_settings(config) | {OWN_SETTINGS: saved.settings.table()}
    write_json(folder / "config.json", settings)
    write_json(folder / "generation_config.json", generation_settings(config, saved.search))
    write_tensors(folder, _stock_tensors(config, saved.params))
    saved.tokenizer.save(folder)
    path = folder / "tokenizer_config.json"
    write_json(path, {**read_json(path), "model_max_length": config.max_length})
    if stock.family_of(config).model_type == "marian" and config.positions == "learned":
        warn(
            "this folder loads as it should, but Marian's save_pretrained leaves out position "
            "tables, and this model's are learned: copy the folder, do not save it anew"
        )


def generation_settings(config: ModelConfig, search: SearchConfig) -> dict[str, Any]:
    """The content of generation_config.json, which makes `generate` search as we do."""
    # A class with no output bias must ban in its search the tokens that only sources hold.
    has_bias = BIAS in stock.stock_names(config)
    source_only = [] if has_bias else [*range(config.num_outputs, config.tgt_vocab_size)]
    return {
        "num_beams": BEAM,
        "length_penalty": search.length_penalty,
        "no_repeat_ngram_size": search.no_repeat_ngram or 0,
        "decoder_start_token_id": config.start_id,
        "eos_token_id": config.eos_id,
        "pad_token_id": config.pad_id,
        "forced_bos_token_id": search.forced_first_id,
        "forced_eos_token_id": None,
        "suppress_tokens": search.banned_ids(config) + source_only or None,
        "renormalize_logits": search.renormalize or bool(source_only),
        "max_length": search.greedy_limit(config) + 1,  # transformers counts the start token
    }


def open_copy(folder: Path) -> Copy:
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    with stock.quietly():
        model = AutoModelForSeq2SeqLM.from_pretrained(folder)
        tokenizer = AutoTokenizer.from_pretrained(folder)

    def greedy(source: Ids, limit: int) -> Ids:
        with stock.quietly():
            ids = model.generate(torch.tensor([source]), num_beams=1, max_length=limit + 1)
        return ids[0, 1:].tolist()

    return Copy(
        f"transformers' {type(model).__name__}",
        logits=partial(stock.stock_logits, model),
        greedy=greedy,
        suppressed=model.generation_config.suppress_tokens or (),
        encode=partial(tokenizer.encode, verbose=False),
        decode=partial(tokenizer.decode, skip_special_tokens=True),
    )


def _stock_tensors(config: ModelConfig, params: dict[str, Any]) -> Tensors:
    family, tensors = stock.family_of(config), explicit.to_explicit(config, params)
    if family.own_sinusoids and config.positions == "sinusoidal":
        # With the class's own tables, the model survives tools that drop or rebuild them.
        tensors = explicit.reorder_features(tensors, explicit.sines_first(config.embed_dim))
    if family.layout is T5:
        factors = stock.t5_factors(config, scales_output=config.tie_embeddings)
        tensors |= {name: tensors[name] * factor for name, factor in factors.items()}
    for name in tensors.keys() & POSITIONS:
        tensors[name] = np.pad(tensors[name], [(family.position_offset, 0), (0, 0)])
    tensors[BIAS] = tensors[BIAS][None]

    # Only Marian can do without a shared table; untied, the other classes keep one unused.
    has_shared = config.shares_source_embedding or family.model_type != "marian"
    shared = {family.layout.tables[SHARED]: tensors[SOURCE]} if has_shared else {}
    if config.tie_embeddings:
        del tensors[OUTPUT]
    if config.shares_source_embedding:
        del tensors[SOURCE], tensors[TARGET]
    names = stock.stock_names(config)
    return shared | {names[name]: tensor for name, tensor in tensors.items() if name in names}

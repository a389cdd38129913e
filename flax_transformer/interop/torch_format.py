"""A folder that `torch_reference.load` opens."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from flax_transformer.data.json_objects import read_json, write_json
from flax_transformer.data.tokenizing.loading import load_tokenizer
from flax_transformer.errors import InputError
from flax_transformer.interop.folders import own_settings, weights_file, write_tensors
from flax_transformer.interop.self_check import Copy, Ids
from flax_transformer.interop.twin import from_torch, to_torch
from flax_transformer.runs import SavedModel

FORMAT_VERSION = 1  # of this folder, which need not change when a run's does


def write(saved: SavedModel, folder: Path) -> None:
    write_json(folder / "config.json", {"format_version": FORMAT_VERSION, **saved.settings.table()})
    write_tensors(folder, to_torch(saved.config, saved.params))


def open_copy(folder: Path) -> Copy:
    import torch

    import torch_reference

    twin = torch_reference.load(folder)

    def logits(source: Ids, decoder_input: Ids) -> np.ndarray:
        with torch.no_grad():
            return twin(torch.tensor([source]), torch.tensor([decoder_input]))[0].numpy()

    return Copy("torch_reference", logits=logits)


def read(source: str, folder: Path) -> tuple[SavedModel, Copy]:
    from safetensors.torch import load_file

    try:
        tensors = load_file(path := weights_file(source, folder))
    except SafetensorError as error:
        raise InputError(f"cannot read {path}: {error}; export it again") from error
    if "tgt_embedding.embedding" in tensors:
        raise InputError(f"{folder} is a run's model already; use that run as it is, or copy it")
    settings = own_settings(read_json(folder / "config.json"), folder)
    saved = SavedModel.of(settings, from_torch(settings.model, tensors), load_tokenizer(folder))
    return saved, open_copy(folder)

"""Find a checkpoint, and read and write its files. Nothing in it is ever run as code."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from flax_transformer.config import SavedConfig
from flax_transformer.data.json_objects import read_json
from flax_transformer.errors import InputError, note

# In order of preference. An index lists the shards of a large checkpoint.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def locate(source: str) -> Path:
    """The folder `source`, or one with the settings and tokenizer of the Hub's model of that id.

    The weights are left for `download_weights`, so that an unusable model is refused cheaply.
    """
    path = Path(source)
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{source} is a file; give the folder that holds config.json")
    if not source or source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise InputError(f"there is no folder {source!r}; give a folder or a Hub id, OWNER/NAME")
    return _download(source, ["*.json", "*.spm", "*.model", "merges.txt"])


def download_weights(source: str, folder: Path) -> None:
    """Complete the `folder` that `locate` gave for a Hub id, with one format of the weights."""
    if Path(source).is_dir():
        return
    note(f"fetching the weights of {source}")
    _download(source, ["model*.safetensors"], revision=folder.name)
    if not any(folder.glob("model*.safetensors")):
        _download(source, ["pytorch_model*.bin"], revision=folder.name)


def own_config(settings: Any, folder: Path) -> SavedConfig:
    """The run's settings, which each of our exports keeps."""
    try:
        return SavedConfig.from_table(
            {key: settings[key] for key in settings if key != "format_version"}
        )
    except TypeError as error:
        raise InputError(
            f"the settings in {folder / 'config.json'} are damaged or from a newer release "
            f"({error}); export the run again, or upgrade flax-transformer"
        ) from error


def write_tensors(folder: Path, tensors: dict[str, np.ndarray]) -> None:
    # safetensors stores an array's memory as it lies, so a strided view must be copied.
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    content = safetensors.numpy.save(contiguous, metadata={"format": "pt"})
    (folder / "model.safetensors").write_bytes(content)


def read_tensors(folder: Path) -> dict[str, np.ndarray]:
    """Every tensor of a PyTorch checkpoint, as float32."""
    path = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if path is None:
        raise InputError(f"{folder} has no weights; it needs one of: {', '.join(WEIGHT_FILES)}")
    if path.suffix != ".json":
        return _read_shard(path)
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict):
        raise InputError(f"{path} has no weight_map; fetch the checkpoint again")
    tensors: dict[str, np.ndarray] = {}
    for name in sorted(set(map(str, shards.values()))):
        tensors |= _read_shard(folder / Path(name).name)
    return tensors


def _read_shard(path: Path) -> dict[str, np.ndarray]:
    import torch
    from safetensors.torch import load_file

    try:
        if path.suffix == ".safetensors":
            tensors = load_file(path)
        else:
            tensors = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, or holds more than tensors and could run code when loaded; "
            "get the model as safetensors"
        ) from error
    except Exception as error:  # a damaged file fails in many ways, and in each reader's own types
        raise InputError(f"cannot read {path}: {error}; fetch the file again") from error
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        raise InputError(f"{path} is not a table of named tensors; save it with save_pretrained")
    return {name: tensor.detach().float().numpy() for name, tensor in tensors.items()}


def _download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, revision=revision))
    except Exception as error:  # the Hub's client lets the errors of its HTTP library through
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is not a folder, and fetching it from the Hugging Face Hub failed: {reason}; "
            "check the name and the network"
        ) from error

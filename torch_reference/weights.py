"""Open a saved model."""

import json
from pathlib import Path

import torch

from .model import Transformer, create_model


def load(folder: str | Path, device: str | torch.device | None = None) -> Transformer:
    """The model in a folder that `flax-transformer export --to torch` wrote, in eval mode."""
    from safetensors.torch import load_file

    settings = json.loads(Path(folder, "config.json").read_text(encoding="utf-8"))
    settings.pop("format_version", None)
    model = create_model(**settings, device=device)
    path = Path(folder, "model.safetensors")
    tensors = load_file(path)
    # `named_parameters` gives a tied table once, as the file does.
    parameters = dict(model.named_parameters())
    for name in sorted(parameters.keys() | tensors.keys()):
        if name not in tensors:
            raise ValueError(f"{path} lacks {name}; write it with `export --to torch`")
        if name not in parameters:
            raise ValueError(f"{path} holds {name}, which the model in config.json does not have")
        found, wanted = tuple(tensors[name].shape), tuple(parameters[name].shape)
        if found != wanted:
            raise ValueError(f"{name} in {path} has shape {found}, but config.json gives {wanted}")
    model.load_state_dict(tensors, strict=False)
    return model.eval()

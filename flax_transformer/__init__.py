"""A Transformer for translation in JAX/Flax."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flax_transformer.api import load, train
    from flax_transformer.errors import InputError
    from flax_transformer.model import create_model
    from flax_transformer.translator import Translator

__all__ = ["InputError", "Translator", "create_model", "load", "train"]

_HOMES = {"InputError": "errors", "create_model": "model", "Translator": "translator"}


def __getattr__(name: str) -> Any:
    # JAX takes seconds to import, and `--help`, `data` and `plan` never need it.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)

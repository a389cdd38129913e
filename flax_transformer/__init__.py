"""A Transformer for translation in JAX/Flax."""

# ruff: noqa: F401  (type checkers need these imports, which `__getattr__` makes on first use)
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flax_transformer.api import explain, export, load, train
    from flax_transformer.data.cleaning.files import clean
    from flax_transformer.devices.process import tune_process
    from flax_transformer.errors import InputError
    from flax_transformer.model import create_model
    from flax_transformer.translator import Translator

__version__ = "0.3.0"

_HOMES = {
    **dict.fromkeys(("train", "load", "explain", "export"), "api"),
    "InputError": "errors",
    "Translator": "translator",
    "clean": "data.cleaning.files",
    "create_model": "model",
    "tune_process": "devices.process",
}
__all__ = sorted(_HOMES)
_PACKAGES = ("data", "model", "parity", "plots", "training")  # each has public names of its own


def __getattr__(name: str) -> Any:
    # JAX takes seconds to import, and `--help` and `data` never need it.
    if name in _PACKAGES:
        return import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES, "__version__"]

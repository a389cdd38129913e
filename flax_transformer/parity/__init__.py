"""Compare a PyTorch module with its Flax port, and find where they first differ."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flax_transformer.errors import require

if TYPE_CHECKING:
    from flax_transformer.parity.porting.compare import (
        compare_decoding,
        compare_modules,
        compare_training,
    )
    from flax_transformer.parity.porting.transfer.weights import transfer_weights

__all__ = ["compare_decoding", "compare_modules", "compare_training", "transfer_weights"]


def __getattr__(name: str) -> Any:
    # PyTorch is optional, so nothing imports it until one of these is asked for.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("torch", name, extra="torch")
    home = "transfer.weights" if name == "transfer_weights" else "compare"
    return getattr(import_module(f"{__name__}.porting.{home}"), name)

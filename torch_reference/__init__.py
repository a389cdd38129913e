"""The textbook Transformer in plain PyTorch: padded batches, no cache, no fusion.

Its files have the names of the Flax model's, to read side by side. It needs only `torch` (and
`safetensors` for `load`), so the folder can be copied out as it is.
"""

from .model import create_model
from .weights import load

__all__ = ["create_model", "load"]

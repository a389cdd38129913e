"""The encoder-decoder, in PyTorch. `flax_transformer.model` has the same files.

Where Flax passes `train`, PyTorch reads the mode that `model.train()` and `model.eval()` set.
"""

from .transformer import Transformer, create_model

__all__ = ["Transformer", "create_model"]

"""The encoder-decoder, in pure Flax. `torch_reference` has the same files, to read beside them."""

from flax_transformer.model.transformer import Transformer, create_model

__all__ = ["Transformer", "create_model"]

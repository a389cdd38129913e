"""Weight transfer and fault finding for any PyTorch module and its Flax port."""

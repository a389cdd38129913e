"""`compare --speed`: the same training and decoding in Flax and in tuned PyTorch."""

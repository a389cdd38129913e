"""Search over many sentences at once, in fixed shapes and with a cache."""

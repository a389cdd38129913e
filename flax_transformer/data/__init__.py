"""Text in, NumPy batches out: readers, the tokenizer, caches and packing. Nothing here uses JAX."""

"""Text as people write it: sentences, spans to copy, and scores. Nothing here uses JAX."""

"""The hardware under JAX, its memory, and one run on many devices and hosts."""

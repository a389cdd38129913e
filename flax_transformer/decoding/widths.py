"""JAX compiles a program for each shape, so sentences are padded to one of a few widths."""

from flax_transformer.config import ModelConfig

NARROWEST = 16


def bucket_width(length: int, config: ModelConfig) -> int:
    """The next power of 2, within the model's limit."""
    return min(next_power_of_2(max(length, NARROWEST)), config.max_length)


def next_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()

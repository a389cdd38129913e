"""`python -m flax_transformer`, for a checkout that is not installed."""

from flax_transformer.cli import main

main()

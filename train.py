"""Train a translation model. The same as `flax-transformer train`; see `--help`."""

import sys

from flax_transformer.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])

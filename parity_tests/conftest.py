import os

from flax_transformer.errors import require

# A suite that skipped itself would look like proof, and be none.
require("torch", "the parity suite", "torch")
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # leave PyTorch its share of a GPU

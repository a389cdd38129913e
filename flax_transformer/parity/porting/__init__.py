"""Check anyone's JAX port against its PyTorch original.

`compare.py` holds the three comparisons. `verdict.py` decides whether a port passes, on the weights
and inputs that `trials/` prepares, and `diagnosis/` explains a failure. `training/` takes the steps
and `transfer/` copies the weights across. All of them run the two models through `tracing/`.
"""

"""What a training run costs, as plain arithmetic: nothing here imports JAX."""

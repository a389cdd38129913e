"""Give both models the same weights, inputs and dropout masks, other than the given ones."""

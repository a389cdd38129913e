"""The loss, the optimizer, its schedule and one training step."""

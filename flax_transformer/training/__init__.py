"""The loss, the optimizer, the step and the loop around it."""

from flax_transformer.training.loss import mean_loss
from flax_transformer.training.optimizer import create_optimizer
from flax_transformer.training.schedule import warmup_cosine

__all__ = ["create_optimizer", "mean_loss", "warmup_cosine"]

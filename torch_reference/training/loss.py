"""Label-smoothed cross-entropy."""

from torch import Tensor


def summed_loss(
    logits: Tensor,  # [..., vocab]
    labels: Tensor,  # [...]
    real: Tensor,  # [...], False at padding
    smoothing: float,
) -> Tensor:
    """The sum over real tokens of −(1 − ε)·log p(label) − ε·mean(log p), with ε = `smoothing`."""
    # In float32, `cross_entropy` gives a confident model less accurate gradients than this does.
    log_probs = logits - logits.logsumexp(-1, keepdim=True)
    gold = log_probs.gather(-1, labels[..., None])[..., 0]
    losses = -(1 - smoothing) * gold - smoothing * log_probs.mean(-1)
    return losses[real].sum()

"""Who may attend to whom. In every mask, True means that the query may see the key.

`torch.nn.Transformer` reads True the other way, as "hidden".
"""

import torch
from torch import Tensor


def padding_mask(
    real_queries: Tensor,  # [batch, queries], False at padding
    real_keys: Tensor,  # [batch, keys]
) -> Tensor:  # [batch, queries, keys]
    """Padding sees nothing, and nothing sees it."""
    return real_queries[:, :, None] & real_keys[:, None, :]


def causal_mask(length: int, device: torch.device | None = None) -> Tensor:  # [length, length]
    """A token sees itself and those before it."""
    return torch.ones(length, length, dtype=torch.bool, device=device).tril()


def sentence_positions(real: Tensor) -> Tensor:  # [batch, length]
    """Each token's position, from the first real one, so that left padding shifts nothing."""
    index = torch.arange(real.shape[1], device=real.device)
    first = real.int().argmax(1, keepdim=True)
    return torch.where(index < first, index, index - first)

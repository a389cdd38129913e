"""Padded batches, one sentence pair to a row."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..config import ModelConfig

Ids = Sequence[int]


class Batch(NamedTuple):
    src: Tensor  # [batch, source]
    tgt: Tensor  # [batch, target]; the start token, then the labels but the last
    labels: Tensor  # [batch, target]


def pad_pairs(
    pairs: Sequence[tuple[Ids, Ids]], config: ModelConfig, device: str | torch.device | None = None
) -> Batch:
    """Each pair is a source and its labels, both ending in the end token."""
    sources = [source for source, _ in pairs]
    labels = [labels for _, labels in pairs]
    inputs = [[config.start_id, *row[:-1]] for row in labels]
    return Batch(*(pad(rows, config.pad_id, device) for rows in (sources, inputs, labels)))


def pad(rows: Sequence[Ids], pad_id: int, device: str | torch.device | None = None) -> Tensor:
    width = max(map(len, rows))
    padded = [[*row, *[pad_id] * (width - len(row))] for row in rows]
    return torch.tensor(padded, dtype=torch.long, device=device)

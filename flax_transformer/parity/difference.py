"""How far apart two tensors are."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
import torch

from flax_transformer.config import BANNED_LOGIT
from flax_transformer.interop.twin import to_numpy


def relative_error(actual: Any, expected: Any, floor: float = 0.0) -> float:
    """The largest difference, as a share of the largest magnitude in `expected`.

    Differences up to `floor` count as none, since a tensor that is truly zero holds only rounding
    noise. A NaN, another shape, or an infinity that the other side lacks gives infinity.
    """
    actual, expected = to_numpy(actual), to_numpy(expected)
    if actual.shape != expected.shape:
        return math.inf
    wide = np.result_type(actual, expected, np.float64)
    actual, expected = actual.astype(wide), expected.astype(wide)
    # A banned token's logit stands for −inf, and would otherwise set the scale.
    finite = np.isfinite(actual) & np.isfinite(expected)
    finite &= (actual != BANNED_LOGIT) | (expected != BANNED_LOGIT)
    if not finite.all():
        if (actual[~finite] != expected[~finite]).any():
            return math.inf
        actual, expected = actual[finite], expected[finite]
    difference = float(np.abs(actual - expected).max(initial=0))
    if difference <= floor:
        return 0.0
    magnitude = float(np.abs(expected).max())
    return difference / magnitude if magnitude else math.inf


@contextmanager
def highest_precision() -> Iterator[None]:
    """Keep both frameworks from rounding float32 products to TF32, as they may on a GPU."""
    # PyTorch refuses to read its older `allow_tf32` flags once these are used, but not the reverse.
    backends = torch.backends
    switches: list[Any] = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]  # type: ignore[attr-defined]
    before = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        with jax.default_matmul_precision("highest"):
            yield
    finally:
        for switch, setting in zip(switches, before, strict=True):
            switch.fp32_precision = setting

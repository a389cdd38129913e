"""Measure how far apart two arrays are, and bring their axes into the same order."""

import math
from itertools import permutations
from typing import Any

import numpy as np

_SAMPLE = np.random.default_rng(0).random(512)  # where to look in an array, as shares of its size

Order = tuple[tuple[int, ...], tuple[int, ...]]  # of a value's axes, and of its partner's


def error(actual: np.ndarray, expected: np.ndarray, ignore: Any = False, floor: float = 0) -> float:
    """The largest difference, as a share of the largest magnitude in `expected` or of `floor`.

    Entries that both sides mask are left out, since they would set the scale. A NaN, another shape,
    or an infinity that the other side lacks gives infinity.
    """
    if actual.shape != expected.shape:
        return math.inf
    skip = masked(actual) & masked(expected) | np.isinf(expected) & (actual == expected) | ignore
    if skip.any():
        actual, expected = actual[~skip], expected[~skip]
    wide = np.result_type(actual, expected, np.float64)
    gap = float(np.abs(np.subtract(actual, expected, dtype=wide)).max(initial=0))
    scale = max(float(np.abs(expected).max(initial=0)), floor)
    if gap == 0:
        return 0.0
    return gap / scale if math.isfinite(gap) and scale else math.inf


def masked(array: np.ndarray) -> np.ndarray:
    """The entries that stand for minus infinity. So does -1e4, if all the rest is small."""
    if array.dtype.kind != "f" or not (array < -9e3).any():
        return np.zeros(array.shape, bool)
    low = (array < -6e4) | (np.abs(array + 1e4) < 100)
    if not low.all() and np.abs(array[~low]).max() < 1e3:
        return low
    return array < -1e8 * max(1, array.max() / 1e3)


def is_constant(array: np.ndarray) -> bool:
    return array.size > 0 and bool((array == array.flat[0]).all())


def is_two_valued(array: np.ndarray) -> bool:
    """Whether the array could be a mask, of zeros and ones or to be added to scores."""
    return array.ndim > 0 and bool((np.isin(array, (0, 1)) | (array.real < -9e3)).all())


def varies(array: np.ndarray) -> bool:
    """False for a mask or a constant, which could match by chance."""
    return len(shown := array[~masked(array)]) > 0 and not is_constant(shown)


def visible(array: np.ndarray) -> np.ndarray:
    """The array with zeros for what is masked or not finite."""
    dropped = masked(array) | ~np.isfinite(array)
    return np.where(dropped, 0, array) if dropped.any() else array


def distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """The norm of the difference relative to that of `expected`. It is steadier than a maximum."""
    actual, expected = (visible(x).astype(np.float64) for x in (actual, expected))
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-30))


def unit(array: np.ndarray) -> np.ndarray:
    array = visible(array).astype(np.float64)
    return array / (np.linalg.norm(array) or 1)


def orders(value: np.ndarray, like: np.ndarray) -> list[Order]:
    """Each way to transpose one of the two, less their axes of length 1. The plainest is first."""
    value, like = value.squeeze(), like.squeeze()
    own, other = tuple(range(value.ndim)), tuple(range(like.ndim))
    found = [(axes, other) for axes in (permutations(own) if value.ndim < 7 else [own])]
    found += [(own, axes) for axes in (permutations(other) if like.ndim < 7 else [])]
    return sorted(dict.fromkeys(found), key=lambda o: value.transpose(o[0]).shape != like.shape)


def reorder(value: np.ndarray, like: np.ndarray, order: Order) -> np.ndarray:
    moved = value.squeeze().transpose(order[0]).reshape(like.squeeze().transpose(order[1]).shape)
    return moved.transpose(np.argsort(order[1])).reshape(like.shape)


def samples(value: np.ndarray, like: np.ndarray, order: Order) -> tuple[np.ndarray, np.ndarray]:
    """Some entries of each array, which are partners under this order."""
    where = (_SAMPLE * like.size).astype(int)
    value, like = value.squeeze().transpose(order[0]), like.squeeze().transpose(order[1])
    return value.flat[where], like.flat[where]


def best_order(value: np.ndarray, like: np.ndarray) -> Order:
    """The order of axes in which the two are most alike. Zeros in `like` have no say."""
    value, like = (visible(x.real).astype(np.float64, copy=False) for x in (value, like))
    candidates = orders(value, like)
    best, least = candidates[0], math.inf
    for order in candidates:
        mine, theirs = samples(value, like, order)
        lengths = np.linalg.norm(mine[theirs != 0]) * np.linalg.norm(theirs)
        gap = float(1 - mine @ theirs / (lengths or 1))
        if gap < 0.64 * least:  # among unrelated values, keep the plainest order
            best, least = order, gap
        if least < 1e-11:
            break
    return best

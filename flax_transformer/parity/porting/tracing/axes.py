"""Bring two arrays that hold the same numbers into the same order of axes."""

import math
from itertools import permutations

import numpy as np

from flax_transformer.parity.porting.tracing.masks import visible

SAMPLE = np.random.default_rng(0).random(512)  # where to look in an array, as shares of its size

Order = tuple[tuple[int, ...], tuple[int, ...]]  # of a value's axes, and of its partner's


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
    where = (SAMPLE * like.size).astype(int)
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


def arrange(value: np.ndarray, like: np.ndarray) -> np.ndarray:
    """`value` in the shape of `like`, with its axes in the order that fits best."""
    return reorder(value, like, best_order(value, like))

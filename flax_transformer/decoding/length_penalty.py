"""Fitting beam search's length penalty, so that translations are as long as their references.

A model that is unsure prefers to stop early, since every further token lowers the probability
(Murray and Chiang 2018). Matching the length takes far fewer pairs than maximising BLEU would.
"""

from collections.abc import Callable

from flax_transformer.config import LENGTH_PENALTY

HIGHER, LOWER = (1.5, 2.0), (0.5, 0.0)  # above 2, the added words are wrong ones
# Closer to the references' length than this, BLEU loses more in precision than it gains in length.
CLOSE_ENOUGH = 0.05


def fit_length_penalty(length_ratio: Callable[[float], float]) -> float:
    """Move away from the usual penalty until the ratio of the lengths reaches 1.

    A penalty that brings it no closer is not taken.
    """
    best, error = LENGTH_PENALTY, length_ratio(LENGTH_PENALTY) - 1
    for penalty in HIGHER if error < 0 else LOWER:
        if abs(error) <= CLOSE_ENOUGH:
            break
        new_error = length_ratio(penalty) - 1
        if new_error * error <= 0:
            return round(best + (penalty - best) * error / (error - new_error), 1)
        if abs(new_error) >= abs(error):
            break
        best, error = penalty, new_error
    return best

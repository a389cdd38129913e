"""How likely each pair is to be noise, learnt with no labels.

Spoiling a corpus's pairs gives examples of each kind of noise. A logistic regression learns to tell
each kind from the pairs that seem good, the regressions then say which pairs seem good, and so on.
They are linear on purpose, since a more flexible model would learn the real noise as good.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy.special import expit

Features = Float[np.ndarray, "pairs features"]

FIRST_ROUNDS, LATER_ROUNDS = 2, 6
SUSPECT = 5  # a pair that is this many times likelier as noise is not learnt from
PENALTY = 3.0  # on the squares of the weights


class NoiseModel:
    def __init__(self, real: Features, spoilt: Sequence[Features]) -> None:
        """`spoilt` has the same pairs as `real`, once for each kind of noise."""
        everything = np.concatenate([real, *spoilt])
        self.mean, self.deviation = everything.mean(axis=0), everything.std(axis=0) + 1e-3
        originals, kinds = self._inputs(real), list(map(self._inputs, spoilt))

        seems_good = np.ones((len(kinds), len(real)), bool)  # to each kind's regression
        for number in range(FIRST_ROUNDS + LATER_ROUNDS):
            taught = zip(kinds, seems_good, strict=True)
            self.weights = np.column_stack([_fit(originals[at], kind[at]) for kind, at in taught])
            ratios = self.ratios(real)
            if number < FIRST_ROUNDS:
                # Noise that starts among the good pairs would stay there, so trust only half.
                seems_good = (ratios <= np.median(ratios, axis=0)).T
            else:
                worst = ratios.max(axis=1)
                seems_good[:] = worst <= max(SUSPECT, np.median(worst))

        # EM estimates how common each kind is, so that a clean corpus loses little.
        self.prior_odds = np.full(len(kinds), 0.05)  # against a good pair
        for _ in range(20):
            odds = ratios * self.prior_odds
            chance_of_good = 1 / (1 + odds.sum(axis=1))
            self.prior_odds = (chance_of_good @ odds / chance_of_good.sum()).clip(0.003, 0.1)

    def ratios(self, features: Features) -> Float[np.ndarray, "pairs kinds"]:
        """How many times likelier each pair is as each kind of noise than as a good pair."""
        return np.exp((self._inputs(features) @ self.weights).clip(max=30))

    def _inputs(self, features: Features) -> Features:
        scaled = ((features - self.mean) / self.deviation).clip(-5, 5)
        return np.column_stack([np.ones(len(features), np.float32), scaled])


def _fit(good: Features, noise: Features) -> Float[np.ndarray, " features"]:
    """The weights of a logistic regression, by Newton's method."""
    inputs = np.concatenate([good, noise])
    is_noise = np.arange(len(inputs)) >= len(good)
    weights = np.zeros(inputs.shape[1])
    for _ in range(8):
        chances = expit(inputs @ weights)
        gradient = inputs.T @ (chances - is_noise) + PENALTY * weights
        hessian = (inputs.T * (chances * (1 - chances))) @ inputs + PENALTY * np.eye(len(weights))
        weights -= np.linalg.solve(hessian, gradient)
    return weights

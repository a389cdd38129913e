"""Scaling laws: how to divide compute between N parameters and D training tokens."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from flax_transformer.errors import InputError

CAVEAT = "These laws were fitted on decoder-only language models that see each token once."


class Run(NamedTuple):
    params: float
    tokens: float

    @property
    def flops(self) -> float:
        """Each parameter costs a token 2 FLOPs forward, and in training 4 more backward."""
        return 6.0 * self.params * self.tokens

    def lifetime_flops(self, inference_tokens: float) -> float:
        return self.flops + 2.0 * self.params * inference_tokens


@dataclass(frozen=True)
class ParametricLoss:
    """loss(N, D) = E + A / N^α + B / D^β"""

    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def __call__(self, params: float, tokens: float) -> float:
        return self.E + self.A / params**self.alpha + self.B / tokens**self.beta

    def cheapest(self, loss: float, inference_tokens: float = 0) -> Run:
        """The N and D that reach `loss` at the least 6·N·D + 2·N·T.

        At that minimum α·A/N^α = β·B/D^β · (1 + T/3D). So the loss is a falling function of D
        alone, and bisection finds D.
        """
        if loss <= self.E:
            raise InputError(f"no model reaches a loss of {loss}; give a --loss above {self.E}")

        def terms(tokens: float) -> tuple[float, float]:
            of_tokens = self.B / tokens**self.beta
            of_params = of_tokens * self.beta / self.alpha * (1 + inference_tokens / (3 * tokens))
            return of_params, of_tokens

        low, high = 1e-100, 1e100
        for _ in range(100):
            tokens = math.sqrt(low * high)
            low, high = (tokens, high) if self.E + sum(terms(tokens)) > loss else (low, tokens)
        return Run((self.A / terms(tokens)[0]) ** (1 / self.alpha), tokens)


@dataclass(frozen=True)
class Law:
    """Every law here puts the optimum on a line D = coefficient · N^exponent."""

    description: str
    coefficient: float
    exponent: float
    loss: ParametricLoss | None = None

    @classmethod
    def from_loss(cls, description: str, loss: ParametricLoss) -> "Law":
        """At equal compute the loss is least where α·A/N^α = β·B/D^β."""
        coefficient = (loss.beta * loss.B / (loss.alpha * loss.A)) ** (1 / loss.beta)
        return cls(description, coefficient, loss.alpha / loss.beta, loss)

    def tokens_for(self, params: float) -> float:
        return self.coefficient * params**self.exponent

    def params_for(self, tokens: float) -> float:
        return (tokens / self.coefficient) ** (1 / self.exponent)

    def optimum(self, flops: float) -> Run:
        """The point of the line where 6·N·D is `flops`."""
        params = (flops / (6 * self.coefficient)) ** (1 / (1 + self.exponent))
        return Run(params, self.tokens_for(params))


LAWS = {
    "chinchilla": Law(
        "a power law through the optima of Hoffmann et al. 2022",
        coefficient=10**0.9353887152390791,
        exponent=1.0409573169995892,
    ),
    "20x": Law("20 tokens a parameter", coefficient=20, exponent=1),
    "parametric": Law.from_loss(
        "E + A/N^α + B/D^β as refitted by Besiroglu et al. 2024",
        ParametricLoss(E=1.8172, A=482.01, B=2085.43, alpha=0.3478, beta=0.3658),
    ),
    "sardana": Law.from_loss(
        "E + A/N^α + B/D^β with the constants that Sardana et al. use",
        ParametricLoss(E=1.69, A=406.4, B=410.7, alpha=0.336, beta=0.283),
    ),
}

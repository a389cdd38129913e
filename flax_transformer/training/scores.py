"""The result of a validation, and how two results are ranked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from flax_transformer.data.summary import printable

METRICS = ("valid_loss", "bleu", "chrf")
SAMPLES = 3


@dataclass(frozen=True)
class Scores:
    """Of one validation set; or the means over several, with each one's own in `sets`."""

    valid_loss: float
    bleu: float
    chrf: float
    samples: list[dict[str, Any]]
    sets: Mapping[str, "Scores"] = field(default_factory=dict)

    @staticmethod
    def mean(sets: Mapping[str, "Scores"]) -> "Scores":
        if len(sets) == 1:
            return next(iter(sets.values()))
        samples = [
            sample | {"set": name}
            for name, own in sets.items()
            for sample in own.samples[: math.ceil(SAMPLES / len(sets))]
        ]
        means = {key: fmean(getattr(own, key) for own in sets.values()) for key in METRICS}
        return Scores(**means, samples=samples, sets=sets)

    def rank(self, keep_by: str) -> list[float]:
        """Weights are ranked by the score; a lower loss breaks a tie. A BLEU under 1 is noise."""
        scores = {"bleu": self.bleu if self.bleu >= 1 else 0.0, "chrf": self.chrf, "loss": 0.0}
        return [scores[keep_by], -self.valid_loss]

    def as_row(self) -> dict[str, Any]:
        """For the metrics. A set's keys are such as `bleu/en:de`."""
        row = {key: getattr(self, key) for key in METRICS}
        for name, own in self.sets.items():
            row |= {f"{key}/{name}": getattr(own, key) for key in METRICS}
        return row | {"samples": self.samples}

    def describe(self, step: int, is_best: bool) -> str:
        kind = "mean validation" if self.sets else "validation"
        lines = [f"step {step:,}: {kind} {self}{'  (best so far)' if is_best else ''}"]
        lines += [f"  {name}: {own}" for name, own in self.sets.items()]
        lines += [f"    {it['source'][:100]}  →  {it['translation'][:100]}" for it in self.samples]
        return "\n".join(map(printable, lines))

    def __str__(self) -> str:
        return f"loss {self.valid_loss:.3f}, BLEU {self.bleu:.1f}, chrF {self.chrf:.1f}"

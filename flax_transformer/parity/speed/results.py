"""What `compare --speed` measured, and whether to trust it: as text, as JSON or on a page."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from flax_transformer.data.summary import printable
from flax_transformer.parity.speed.turns import Spread, ratio

BUSY_SHARE = 0.1  # of the cores' time, taken by other programs
STEADY_WITHIN = 1.3  # a side's fastest turn at training, divided by its slowest
LOSS_TOLERANCE = 0.1
SETTLED_STEPS = 100  # in fewer, the two sides' own dropout has not yet evened out
STRETCHES = 5  # of the loss curves, each compared by its mean


@dataclass
class Measured:
    """One framework's figures."""

    settings: str
    first_step_seconds: float
    losses: list[float]
    training: list[float] = field(default_factory=list)  # tokens a second in each round
    decoding: list[float] = field(default_factory=list)  # sentences a second in each round
    peak_bytes: int = 0

    def to_dict(self) -> dict[str, Any]:
        return {
            "tokens_per_second": Spread.of(self.training).median,
            "tokens_per_second_by_round": self.training,
            "first_step_seconds": self.first_step_seconds,
            "peak_bytes": self.peak_bytes,
            "sentences_per_second": Spread.of(self.decoding).median,
            "sentences_per_second_by_round": self.decoding,
            "losses": self.losses,
            "settings": self.settings,
        }

    def mean_losses(self) -> dict[int, float]:
        """By the last step of each stretch. The means even out the two sides' own dropout."""
        stretches = np.array_split(self.losses, min(STRETCHES, len(self.losses)))
        ends = np.cumsum([len(each) for each in stretches]).tolist()
        return {end: float(each.mean()) for end, each in zip(ends, stretches, strict=True)}


@dataclass(frozen=True)
class SpeedComparison:
    flax: Measured
    torch: Measured
    device: str
    model: str
    flops_per_token: float
    others_cpu_share: float
    sentences: int
    same_translations: int
    translations: list[tuple[str, ...]]  # a source, and then Flax's and PyTorch's translations
    dropout: float = 0.0

    @property
    def loss_gap(self) -> float:
        ours, theirs = (list(side.mean_losses().values()) for side in (self.flax, self.torch))
        return float(np.abs(np.subtract(ours, theirs)).max())

    @property
    def ok(self) -> bool:
        noise = (SETTLED_STEPS / len(self.flax.losses)) ** 0.5 if self.dropout else 1
        return self.loss_gap <= LOSS_TOLERANCE * max(noise, 1)

    @property
    def doubt(self) -> str | None:
        """Why the times cannot be trusted, if they cannot."""
        swing = max(max(side.training) / min(side.training) for side in (self.flax, self.torch))
        if self.others_cpu_share > BUSY_SHARE:
            cause = f"other programs took {self.others_cpu_share:.0%} of the processor"
        elif swing > STEADY_WITHIN:
            cause = f"one side's speed changed {swing:.1f}-fold between its turns"
        else:
            return None
        return f"The machine was too busy to trust these times: {cause}. Run it again when idle."

    def setting(self) -> list[str]:
        sides = f"Flax: {self.flax.settings}", f"PyTorch: {self.torch.settings}"
        return [f"{self.device}; {self.model}", *sides]

    def headline(self) -> str:
        training, decoding = (each.show("{:.2f}") for each in self._ratios().values())
        return f"Flax trains {training} times as fast as PyTorch, and decodes {decoding} times."

    def agreement(self) -> str:
        outcome = "agree" if self.ok else "differ"
        return (
            f"The loss curves {outcome}: their means are up to {self.loss_gap:.2g} apart. "
            f"{self.same_translations:,} of {self.sentences:,} translations are the same."
        )

    def rows(self) -> list[tuple[str, ...]]:
        """The table of figures, with a column for Flax and one for PyTorch."""
        both = self.flax, self.torch
        return [
            ("Training, tokens a second", *(Spread.of(it.training).show() for it in both)),
            ("Time to the first step", *(f"{it.first_step_seconds:.1f} s" for it in both)),
            ("Peak memory in training", *(f"{it.peak_bytes / 1e6:,.0f} MB" for it in both)),
            ("Decoding, sentences a second", *(Spread.of(it.decoding).show() for it in both)),
        ]

    def to_dict(self) -> dict[str, Any]:
        sides = {"flax": self.flax.to_dict(), "torch": self.torch.to_dict()}
        ratios = {name: each._asdict() for name, each in self._ratios().items()}
        verdicts = {"ok": self.ok, "busy": bool(self.doubt)}
        return verdicts | asdict(self) | sides | ratios | {"loss_gap": self.loss_gap}

    def __str__(self) -> str:
        ours, theirs = self.flax.mean_losses(), self.torch.mean_losses()
        losses = [(f"Loss to step {at:,}", f"{ours[at]:.3f}", f"{theirs[at]:.3f}") for at in ours]
        rows = [("", "Flax", "PyTorch"), *self.rows(), *losses]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines = [*self.setting(), "", *table, ""]
        for source, in_flax, in_torch in self.translations:
            lines += [source, f"  Flax:    {in_flax}", f"  PyTorch: {in_torch}", ""]
        lines += filter(None, [self.agreement(), self.headline(), self.doubt])
        return "\n".join(map(printable, lines))

    def write_page(self, path: Path) -> Path:
        from flax_transformer.plots import losses_figure
        from flax_transformer.plots.page import Block, heading, table, verdict, write_page

        blocks: list[Block] = [
            verdict(not self.doubt, self.doubt or self.headline()),
            *self.setting(),
            table(["", "Flax", "PyTorch"], self.rows(), "numbers"),
            "Each framework ran in a process of its own, and they took turns. A speed is the "
            "median of the rounds, with the lowest and the highest in brackets. The time to the "
            "first step includes importing and compiling. Decoding is greedy, in float32.",
            heading("Loss"),
            "Both take the same batches from the same weights, but each draws its own dropout.",
            losses_figure(self.flax.losses, self.torch.losses),
            verdict(self.ok, self.agreement()),
        ]
        if self.translations:
            listed = table(["Source", "Flax", "PyTorch"], self.translations)
            blocks += [heading("Translations"), listed]
        return write_page(path, "Flax and PyTorch, side by side", blocks)

    def _ratios(self) -> dict[str, Spread]:
        return {
            "training_ratio": ratio(self.flax.training, self.torch.training),
            "decoding_ratio": ratio(self.flax.decoding, self.torch.decoding),
        }

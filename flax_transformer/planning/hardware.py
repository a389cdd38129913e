"""GPUs, and the compute that a number of them deliver."""

import math
from dataclasses import dataclass

from flax_transformer.devices.cards import CARDS, Card
from flax_transformer.errors import InputError
from flax_transformer.planning.quantities import DAY

DEFAULT_EFFICIENCY = 0.5


@dataclass(frozen=True)
class Cluster:
    gpu: Card
    count: int = 1
    efficiency: float = DEFAULT_EFFICIENCY  # the share of the peak that training reaches

    @property
    def flops_a_day(self) -> float:
        return self.count * self.gpu.peak_tflops * 1e12 * self.efficiency * DAY


def find_gpu(name: str | None, peak_tflops: float | None) -> Card | None:
    """A known GPU, or any other by its peak. None if neither is given."""
    known = CARDS.get((name or "").strip().lower())
    if peak_tflops is not None:
        if known:
            raise InputError(
                f"--gpu {name} has a peak of {known.peak_tflops:g} TFLOP/s already; "
                "give only one of --gpu, --peak-tflops"
            )
        return Card(name or "GPU", peak_tflops, memory_gb=math.inf)
    if name is not None and not known:
        raise InputError(
            f"the GPU {name!r} is not known; give its dense bf16 peak with --peak-tflops, "
            f"or give --gpu one of: {', '.join(CARDS)}"
        )
    return known

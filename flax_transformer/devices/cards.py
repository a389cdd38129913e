"""NVIDIA's cards, with the figures of their datasheets."""

from typing import NamedTuple


class Card(NamedTuple):
    name: str
    peak_tflops: float  # in dense bf16 with float32 sums, or in float32 if the card has no bf16
    memory_gb: float | None = None  # None if it is not known
    bf16: bool = True


CARDS = {
    "p100": Card("P100", 9.3, 16, bf16=False),
    "v100": Card("V100", 15.7, 16, bf16=False),
    "t4": Card("T4", 8.1, 16, bf16=False),
    "a10": Card("A10", 125, 24),
    "a100": Card("A100", 312, 80),
    "a100-40gb": Card("A100 40GB", 312, 40),
    "l4": Card("L4", 121, 24),
    "l40s": Card("L40S", 362, 48),
    "h100": Card("H100 SXM", 989, 80),
    "h100-pcie": Card("H100 PCIe", 756, 80),
    "h200": Card("H200 SXM", 989, 141),
    "b200": Card("B200", 2250, 180),
    "rtx-3060": Card("RTX 3060", 25.5, 12),
    "rtx-3080": Card("RTX 3080", 59.5, 10),
    "rtx-3090": Card("RTX 3090", 71, 24),
    "rtx-4070": Card("RTX 4070", 58.3, 12),
    "rtx-4080": Card("RTX 4080", 97.5, 16),
    "rtx-4090": Card("RTX 4090", 165, 24),
    "rtx-5080": Card("RTX 5080", 113, 16),
    "rtx-5090": Card("RTX 5090", 210, 32),
}

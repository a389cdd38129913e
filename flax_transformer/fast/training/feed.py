"""Batches on their way from the corpus to the devices."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from flax_transformer.config import ModelConfig, TrainConfig
from flax_transformer.data.batches import Batch, Batches, Position, fill_batch, read_from
from flax_transformer.data.concatenation import Concatenation
from flax_transformer.data.packing import Shape
from flax_transformer.data.tokenizing.tokens import TokenizedPairs
from flax_transformer.devices.mesh import Placement

PREFETCH = 2  # batches


class Ready(NamedTuple):
    """A batch on the devices."""

    batch: Batch
    shape: Shape
    pairs: int
    tokens: int
    after: Position


def padded(shape: Shape, devices: int, config: TrainConfig) -> Shape:
    """Only empty rows are added, so the number of devices changes no batch and no mask."""
    multiple = devices * config.accumulate
    return shape._replace(rows=-(-shape.rows // multiple) * multiple)


def feed(
    model: ModelConfig,
    config: TrainConfig,
    placement: Placement,
    pairs: TokenizedPairs,
    batches: Batches,
    start: Position,
    concatenation: Concatenation | None = None,
) -> Generator[Ready, None, None]:
    """Batches without end. A thread packs this host's rows of the next ones, and sends them."""
    layouts = read_from(batches, start)

    def prepare() -> Ready:
        layout, after = next(layouts)
        layout = layout._replace(shape=padded(layout.shape, placement.mesh.size, config))
        indices, rows = layout.indices(), placement.own_rows(layout.shape.rows)
        counts = len(indices), int(pairs.lengths[indices].sum())  # as epochs count them
        shown = pairs.in_epoch(after.epoch)
        if concatenation:
            own = concatenation(shown, layout, [config.seed, *after], rows)
        else:
            own = shown, layout.only(rows)
        batch = placement.put_batch(fill_batch(*own, model), layout.shape.rows)
        return Ready(batch, layout.shape, *counts, after)

    with ThreadPoolExecutor(1) as thread:
        ahead = deque(thread.submit(prepare) for _ in range(PREFETCH))
        while True:
            ahead.append(thread.submit(prepare))
            yield ahead.popleft().result()

"""Training in PyTorch: the tutorial's recipe, and the tuned one."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file

from benchmarks.peers.tuned import Pair, TunedModel, like_length_batches
from benchmarks.timing import per_second
from torch_reference.config import ModelConfig, TrainConfig
from torch_reference.model import Transformer
from torch_reference.training.batches import Batch, pad_pairs
from torch_reference.training.schedule import learning_rate

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TUTORIAL_PAIRS = 128
CPU_SLOTS = 8192  # in one forward pass; the tutorial's widest batches would need 20 GB at once


class Tutorial:
    """The textbook model, dropout everywhere, and random batches padded to their longest."""

    def __init__(self, pairs: list[Pair], model: dict[str, Any], recipe: dict[str, Any]) -> None:
        self.pairs, self.recipe = pairs, TrainConfig(**recipe)
        self.config = replace(ModelConfig(**model), inner_dropout=None, output_vocab_size=None)
        self.model = Transformer(self.config).to(DEVICE)
        self.optimizer = _adamw(self.model, self.recipe, fused=False)
        self.rng = np.random.default_rng(0)

    def warm_up(self) -> float:
        """Seconds spent compiling."""
        self.turn(0)  # a whole step, to fault its memory in
        return 0.0

    def turn(self, seconds: float) -> float:
        """Real tokens a second, over whole steps for at least this long."""
        draws = (self.rng.choice(len(self.pairs), TUTORIAL_PAIRS) for _ in itertools.count())
        return _speed(self._step, ([self.pairs[i] for i in draw] for draw in draws), seconds)

    def _step(self, pairs: list[Pair]) -> None:
        batch, pad_id = _padded(pairs, self.config), self.config.pad_id
        slots, tokens = batch.src.numel() + batch.tgt.numel(), (batch.labels != pad_id).sum()
        parts = math.ceil(slots / CPU_SLOTS) if DEVICE == "cpu" else 1
        loss = torch.nn.CrossEntropyLoss(
            ignore_index=pad_id, label_smoothing=self.recipe.label_smoothing, reduction="sum"
        )
        for src, tgt, labels in zip(*(each.chunk(parts) for each in batch), strict=True):
            (loss(self.model(src, tgt).flatten(0, 1), labels.flatten()) / tokens).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


class Tuned:
    """Like-length batches, fused AdamW, and on request bf16 autocast and `torch.compile`."""

    def __init__(
        self,
        pairs: list[Pair],
        model: dict[str, Any],
        recipe: dict[str, Any],
        slots: int,
        bf16: bool = False,
        compiled: bool = False,
        branch_init: float = 1.0,
    ) -> None:
        torch.manual_seed(0)
        self.config, self.recipe = ModelConfig(**model), TrainConfig(**recipe)
        self.model, self.bf16, self.compiled = TunedModel(self.config).to(DEVICE), bf16, compiled
        for name, weight in self.model.named_parameters():
            if name.endswith(("out_proj.weight", "linear2.weight")):
                weight.data *= branch_init
        self.optimizer = _adamw(self.model, self.recipe, fused=True)
        self.batches = (b for n in itertools.count() for b in like_length_batches(pairs, slots, n))
        if compiled:
            self.model.compile_layers()

    def warm_up(self) -> float:
        began = time.perf_counter()
        self._step(next(self.batches))
        if self.compiled and _graphs() < 3:
            raise RuntimeError("PyTorch did not compile both kinds of layer and the loss")
        return time.perf_counter() - began if self.compiled else 0.0

    def turn(self, seconds: float) -> float:
        """A turn in which PyTorch compiled again is taken again."""
        graphs = _graphs()
        speed = _speed(self._step, self.batches, seconds)
        return speed if _graphs() == graphs else self.turn(seconds)

    def train(self, snapshots: list[tuple[float, str]]) -> None:
        """One schedule, driven by the clock. Each snapshot is its seconds and its file."""
        began = time.monotonic()
        for seconds, path in snapshots:
            while (elapsed := time.monotonic() - began) < seconds:
                (group,) = self.optimizer.param_groups
                group["lr"] = learning_rate(elapsed / snapshots[-1][0], self.recipe)
                self._step(next(self.batches))
            save_file(self.model.flax_tensors(), path)

    def _step(self, pairs: list[Pair]) -> None:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.bf16):
            loss = self.model(_padded(pairs, self.config), self.recipe.label_smoothing)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.clip_norm, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()


def _graphs() -> int:
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def _adamw(model: torch.nn.Module, recipe: TrainConfig, fused: bool) -> torch.optim.AdamW:
    settings = recipe.lr, (recipe.beta1, recipe.beta2), recipe.adam_eps, recipe.weight_decay
    return torch.optim.AdamW(model.parameters(), *settings, fused=fused or None)


def _padded(pairs: Sequence[Any], config: ModelConfig) -> Batch:
    batch = pad_pairs(pairs, config)
    if DEVICE == "cpu":
        return batch
    return Batch(*(each.pin_memory().to(DEVICE, non_blocking=True) for each in batch))


def _speed(step: Any, batches: Iterator[list[Pair]], seconds: float) -> float:
    def next_step() -> int:
        pairs = next(batches)
        step(pairs)
        return sum(len(source) + len(labels) for source, labels in pairs)

    return per_second(next_step, seconds, getattr(torch, DEVICE).synchronize)

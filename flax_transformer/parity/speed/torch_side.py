"""PyTorch's side, and the trials that find its fastest settings on this machine."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from itertools import chain
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import torch

from flax_transformer.config import settings_of
from flax_transformer.data.batches import Batch
from flax_transformer.errors import InputError
from flax_transformer.parity.speed.torch_model import TunedModel
from flax_transformer.parity.speed.torch_optimizer import TunedOptimizer
from flax_transformer.parity.speed.turns import ratio
from flax_transformer.parity.speed.workload import Ids, Weights, Workload
from torch_reference import config as twin_config
from torch_reference.model import Transformer
from torch_reference.training.schedule import learning_rate

Tuning = dict[str, Any]

TRIAL_SECONDS = 1.5


class TorchSide:
    def __init__(self, work: Workload, device: str, cores: int, tuning: Any = None) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise InputError(
                "Flax runs on a GPU that this PyTorch cannot use; install a CUDA build of torch, "
                "or set JAX_PLATFORMS=cpu to compare on the CPU"
            )
        self.work, self.device = work, device
        self.threads = sorted({max(cores // share, 1) for share in (1, 2, 4)}, reverse=True)
        self.recipe = twin_config.TrainConfig(
            **settings_of(twin_config.TrainConfig, asdict(work.train))
        )
        torch.manual_seed(work.train.seed)
        twin = Transformer(twin_config.ModelConfig(**asdict(work.model)))
        widths = [each.shape[1] for batch in work.batches for each in batch]
        self.model = TunedModel(twin, max(work.model.max_length, *widths), device)
        self._load(work.weights)
        self.optimizer = TunedOptimizer(twin, work.train)
        self.tuning: Tuning = {}
        if tuning:
            self.apply(tuning)

    def tune(self) -> tuple[Tuning, float]:
        """The fastest settings for training, and a step's seconds. The weights are spoilt."""
        precisions = ["float32"] if self.work.train.precision == "float32" else ["float32", "bf16"]
        # On a GPU, JAX too lets the float32 products of training round their factors, to TF32.
        may_round = "bf16" in precisions or self.device == "cuda"
        choices: dict[str, list[Any]] = {
            "threads": self.threads,
            "matmul_precision": ["medium", "highest"] if may_round else self._exact_products(),
            "precision": precisions,
            "muon_precision": precisions if self.optimizer.stacks else ["float32"],
            "fused_attention": [False, True],
        }
        return self._fastest(choices, partial(self.train, [0], 1))

    def apply(self, tuning: Tuning) -> None:
        self.tuning |= tuning
        torch.set_num_threads(self.tuning["threads"])
        torch.set_float32_matmul_precision(self.tuning["matmul_precision"])
        self.model.fused_attention = self.tuning["fused_attention"]
        narrow = self.tuning["muon_precision"] == "bf16"
        self.optimizer.muon_dtype = torch.bfloat16 if narrow else torch.float32

    def describe(self) -> str:
        settings = (f"{name.replace('_', ' ')} {value}" for name, value in self.tuning.items())
        return ", ".join([f"torch {torch.__version__}", *settings])

    def warm_up(self) -> None:
        """The first pass over a shape picks its kernels and claims its memory."""
        for batch in self.work.one_of_each_shape():
            self._gradients(batch)

    def train(self, steps: list[int], total: int) -> list[float]:
        self.model.twin.train()
        losses = []
        for step in steps:
            losses.append(self._gradients(self.work.batch(step)))
            self.optimizer.step(learning_rate(step / total, self.recipe))
        return torch.stack(losses).tolist()  # this waits for the device

    def device_peak_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated() if self.device == "cuda" else None

    def prepare_decoding(self, weights: Weights, sources: list[Ids]) -> list[Ids]:
        self._load(weights)
        self.model.twin.eval()
        choices: dict[str, list[Any]] = {
            "side_by_side": [False, True] if self.device == "cpu" else [False],
            "threads": self.threads,
            "matmul_precision": self._exact_products(),
            "sentences": [256, 64, 1024],  # in a batch
            "fused_attention": [True, False],
        }
        self._fastest(choices, partial(self.decode, sources))
        return self.decode(sources)

    def decode(self, sources: list[Ids]) -> list[Ids]:
        """In batches of like length, which may run side by side with a thread for each."""
        order = sorted(range(len(sources)), key=lambda i: -len(sources[i]))
        size, threads = self.tuning["sentences"], self.tuning["threads"]
        batches = [[sources[i] for i in order[at : at + size]] for at in range(0, len(order), size)]
        search = partial(self.model.greedy, search=self.work.search)
        if self.tuning["side_by_side"]:
            with ThreadPoolExecutor(threads, "search", torch.set_num_threads, (1,)) as pool:
                written = list(pool.map(search, batches))
        else:
            written = list(map(search, batches))
        found = dict(zip(order, chain.from_iterable(written), strict=True))
        return [found[i] for i in range(len(sources))]

    def _gradients(self, batch: Batch) -> torch.Tensor:
        """Leave them on the weights, and return the loss."""
        real = np.flatnonzero(batch.tgt_segments)  # found on the host, so a GPU need not be asked
        self.model.twin.zero_grad()
        with torch.autocast(self.device, torch.bfloat16, self.tuning["precision"] == "bf16"):
            smoothing = self.work.train.label_smoothing
            loss = self.model.loss(map(self._send, batch), self._send(real), smoothing)
        loss.backward()
        return loss.detach()

    def _send(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.tensor(array, dtype=torch.long)
        return tensor if self.device == "cpu" else tensor.pin_memory().cuda(non_blocking=True)

    def _load(self, weights: Weights) -> None:
        for name, parameter in self.model.twin.named_parameters():
            parameter.data.copy_(torch.from_numpy(weights[name]))

    def _exact_products(self) -> list[str]:
        """On some CPUs, "medium" precision rounds nothing, and only picks a faster library."""
        torch.set_float32_matmul_precision("medium")
        matrix = torch.rand(256, 256, device=self.device)
        is_exact = torch.equal(matrix @ torch.eye(256, device=self.device), matrix)
        return ["medium", "highest"] if is_exact else ["highest"]

    def _fastest(self, choices: dict[str, list[Any]], work: Callable) -> tuple[Tuning, float]:
        """Change one setting at a time, and keep each change that saves time.

        A change takes turns with the best so far, since the machine's own speed may drift.
        """

        def seconds_with(tuning: Tuning) -> float:
            self.apply(tuning)
            began = perf_counter()
            work()
            return perf_counter() - began

        best = {name: values[0] for name, values in choices.items()}
        seconds = seconds_with(best)  # a first call is slow, so no choice rests on one
        # The best number of threads depends on the other settings, so it is tried again last.
        for name in [*choices, "threads"]:
            for value in [each for each in choices[name] if each != best[name]]:
                changed = best | {name: value}
                seconds_with(changed)
                old: list[float] = []
                new: list[float] = []
                while sum(old) + sum(new) < TRIAL_SECONDS:
                    old.append(seconds_with(best))
                    new.append(seconds_with(changed))
                if ratio(new, old).median < 1:
                    best = changed
                seconds = min(median(old), median(new))
        self.apply(best)
        return best, seconds

"""JoeyNMT's own model, batches, training loop and beam search, on our token ids as its words."""

import copy
import logging
import random
import sys
import time
from pathlib import Path
from typing import Any

from joeynmt.config import parse_global_args
from joeynmt.prediction import predict, prepare
from joeynmt.training import TrainManager

from torch_reference.config import ModelConfig, TrainConfig
from torch_reference.training.schedule import learning_rate

Ids = list[int]


class Joey:
    def __init__(
        self,
        folder: str,
        pairs: list[list[Ids]],
        sources: list[Ids],
        model: dict[str, Any],
        recipe: dict[str, Any],
        batch_pairs: int,
    ) -> None:
        logging.disable(logging.INFO)
        root, self.recipe = Path(folder), TrainConfig(**recipe)
        (root / "model").mkdir(parents=True)
        pairs = _in_blocks_of_like_length(pairs, batch_pairs)
        texts = {"train.src": [s for s, _ in pairs], "train.trg": [t for _, t in pairs]}
        for name, rows in (texts | {"test.src": sources}).items():
            # JoeyNMT adds an end token of its own.
            (root / name).write_text("".join(" ".join(map(str, ids[:-1])) + "\n" for ids in rows))
        words = sorted({token for rows in texts.values() for ids in rows for token in ids})
        (root / "vocabulary").write_text("".join(f"{word}\n" for word in words))
        settings = _settings(root, ModelConfig(**model), self.recipe, batch_pairs)
        self.args = parse_global_args(settings)
        self.model, self.train_data, _, self.test_data = prepare(self.args, rank=0, mode="train")

    def train(self, snapshots: list[float]) -> list[list[Ids]]:
        """Train until the last of these seconds; then translate with the weights from each."""
        args = self.args
        weights: list[dict[str, Any]] = []
        manager = TrainManager(
            rank=0,
            model=self.model,
            model_dir=args.model_dir,
            device=args.device,
            autocast=args.autocast,
            train_args=args.train,
            dev_args=args.test,
        )
        began, recipe, model = time.monotonic(), self.recipe, self.model

        class Clock:
            """Its own schedules count steps. This one gives it the cosine that the others have."""

            def step(self, count: int) -> None:
                elapsed = time.monotonic() - began
                for group in manager.optimizer.param_groups:
                    group["lr"] = learning_rate(elapsed / snapshots[-1], recipe)
                if elapsed >= snapshots[len(weights)]:
                    weights.append(copy.deepcopy(model.state_dict()))
                if len(weights) == len(snapshots):
                    raise KeyboardInterrupt  # as SIGINT would

            def state_dict(self) -> dict[str, Any]:
                return {}

        manager.scheduler, manager.scheduler_step_at = Clock(), "step"
        manager.train_and_validate(self.train_data, self.test_data)
        return [self._translate(each) for each in weights]

    def _translate(self, weights: dict[str, Any]) -> list[Ids]:
        args = self.args
        self.model.load_state_dict(weights)
        lines = predict(
            self.model,
            self.test_data,
            args.device,
            args.n_gpu,
            args=args.test,
            autocast=args.autocast,
        )[2]
        return [[int(word) for word in line.split() if word.isdecimal()] for line in lines]


def _in_blocks_of_like_length(pairs: list[list[Ids]], size: int) -> list[list[Ids]]:
    """JoeyNMT does not sort, so its own batches are mostly padding. It reads these in order."""
    rng = random.Random(0)
    ordered = sorted(rng.sample(pairs, len(pairs)), key=lambda pair: max(map(len, pair)))
    blocks = [ordered[i : i + size] for i in range(0, len(ordered), size)]
    *whole, last = blocks
    return [pair for block in [*rng.sample(whole, len(whole)), last] for pair in block]


def _settings(root: Path, model: ModelConfig, recipe: TrainConfig, pairs: int) -> dict[str, Any]:
    def side(name: str) -> dict[str, Any]:
        return {"lang": name, "level": "word", "voc_file": str(root / "vocabulary")}

    def stack(layers: int) -> dict[str, Any]:
        return {
            "type": "transformer",
            "num_layers": layers,
            "num_heads": model.num_heads,
            "hidden_size": model.embed_dim,
            "ff_size": model.hidden_dim,
            "dropout": model.dropout,
            "layer_norm": "pre",
            "embeddings": {"embedding_dim": model.embed_dim, "scale": True},
        }

    return {
        "name": "peer",
        "model_dir": str(root / "model"),
        "data": {
            "train": str(root / "train"),
            "test": str(root / "test"),
            "src": side("src"),
            "trg": side("trg"),
        },
        "training": {
            "optimizer": "adam",
            "adam_betas": [recipe.beta1, recipe.beta2],
            "learning_rate": recipe.lr / 100,  # for the first step
            "learning_rate_min": 0,
            "scheduling": "decaying",  # one must be named; `Joey.train` replaces it
            "label_smoothing": 0.0,  # it smooths with a dense target, which is slow on a CPU
            "clip_grad_norm": recipe.clip_norm,
            "normalization": "tokens",
            "batch_size": pairs,
            "shuffle": False,
            "epochs": sys.maxsize - 1,
            "logging_freq": sys.maxsize,
            "validation_freq": sys.maxsize,
        },
        "testing": {"beam_size": 4, "beam_alpha": 1.0, "generate_unk": False},
        "model": {
            "initializer": "xavier_uniform",
            "embed_initializer": "normal",
            "embed_init_weight": model.embed_dim**-0.5,
            "tied_embeddings": True,
            "tied_softmax": True,
            "encoder": stack(model.num_layers),
            "decoder": stack(model.decoder_layers),
        },
    }

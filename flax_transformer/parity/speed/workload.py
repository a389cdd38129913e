"""What both frameworks are given. This imports neither, so that each process holds only its own."""

from dataclasses import dataclass

import numpy as np

from flax_transformer.config import ModelConfig, SearchConfig, TrainConfig
from flax_transformer.data.batches import Batch

Weights = dict[str, np.ndarray]  # under the PyTorch twin's names
Ids = list[int]


@dataclass(frozen=True)
class Workload:
    model: ModelConfig
    train: TrainConfig
    search: SearchConfig
    weights: Weights
    batches: list[Batch]

    def batch(self, step: int) -> Batch:
        """A fast device gets through the batches, and then starts on them again."""
        return self.batches[step % len(self.batches)]

    def describe(self) -> str:
        model, parameters = self.model, sum(each.size for each in self.weights.values())
        return (
            f"{parameters:,} parameters, width {model.embed_dim}, "
            f"{model.num_layers}+{model.decoder_layers} layers, dropout {model.dropout:g}, "
            f"{'Muon' if self.train.optimizer == 'muon' else 'AdamW'}, "
            f"about {self.batch(0).count_tokens():,} tokens a step"
        )

    def one_of_each_shape(self) -> list[Batch]:
        return list({(each.src.shape, each.tgt.shape): each for each in self.batches}.values())

"""The budget, the batches and the optimizer."""

from dataclasses import dataclass
from typing import Literal

from flax_transformer.config.fields import POSITIVE, check_fields, fraction, setting, size
from flax_transformer.errors import InputError

Precision = Literal["auto", "float32", "bf16"]

BUDGETS = ("epochs", "steps", "minutes")
STATE_BYTES = 16  # for each parameter: the weight, its gradient and Adam's two moments, in float32


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    epochs: int | None = setting(None, "Train for this many passes over the corpus.")
    steps: int | None = setting(None, "Train for this many optimizer steps.")
    minutes: float | None = setting(None, "Fit the whole command into this time.", least=POSITIVE)
    seed: int = setting(0, "Fixes the weights, batches and dropout.", least=0, below=2**31)
    batch_tokens: int = setting(2048, "Source and target slots in one optimizer step.", least=8)
    batch_pairs: int | None = setting(None, "Pad batches of this many random pairs; do not pack.")
    variation: float = fraction(0.0, "Share of pairs varied in quotes, case and spans to copy.")
    concatenation: float = fraction(0.0, "Chance that a pair continues the one before in its row.")
    accumulate: int = setting(1, "Cut each batch into this many parts, to save memory.")
    branch_init: float = setting(0.3, "Start each sublayer's last matrix at this scale.", least=0)
    optimizer: Literal["adamw", "muon"] = setting(
        "adamw", "muon steps the layers' matrices by Muon, and all else by AdamW."
    )
    lora: int | None = size(None, "With --init-from, train only updates of this rank.")
    lr: float = setting(1e-3, "Peak learning rate.", least=POSITIVE)
    warmup: float = fraction(0.05, "Share of the run over which the rate rises.")
    num_cycles: float = setting(0.5, "Cosine waves after warm-up; 0.5 falls to 0 once.", least=0)
    beta1: float = fraction(0.9, "Decay of Adam's first moment.")
    beta2: float = fraction(0.98, "Decay of Adam's second moment.")
    adam_eps: float = setting(1e-9, "Added to Adam's denominator.", least=POSITIVE)
    weight_decay: float = setting(0.01, "AdamW's decay, on every weight.", least=0)
    clip_norm: float = setting(1.0, "Largest gradient norm; 0 for no clipping.", least=0)
    label_smoothing: float = fraction(
        0.1, "Probability spread over all that the model may write; 0 for a pretrained model."
    )
    precision: Precision = setting(
        "auto", "Precision of products; auto is bf16 on a processor that has it."
    )
    fused_attention: bool = setting(True, "Use cuDNN's attention where its limits allow.")
    remat: bool = setting(False, "Redo each layer in the backward pass, to save memory.")
    shard_weights: bool = setting(False, "Split weights and optimizer state over the devices.")
    eval_every: int | None = setting(None, "Validate every this many steps.")
    valid_pairs: int = setting(1000, "Most pairs of each validation set scored in training.")
    keep_by: Literal["bleu", "chrf", "loss"] = setting(
        "bleu", "The validation score that picks the weights to keep."
    )
    patience: int | None = setting(None, "Stop after this many validations with no gain.")
    checkpoint_every: int | None = setting(None, "Save a checkpoint every this many steps.")
    tensorboard: bool = setting(False, "Also write the metrics for TensorBoard.")
    new_tokens: int = 0  # how many of each table's last rows fine-tuning added
    final_pairs: int = 1000  # most pairs of each validation set in the final score
    validate_start: bool = False  # score the starting weights, which training must then beat
    fit_length_penalty: bool = True

    def __post_init__(self) -> None:
        check_fields(self)
        if self.epochs and self.steps:
            raise InputError("give only one of --epochs, --steps")

    @property
    def validations(self) -> int:
        """In the whole run, unless `eval_every` is set.

        A run of a few minutes has time for few. So has a pretrained model, which is large.
        """
        if self.patience:
            return 8
        usual = min(max(round(self.minutes / 2), 3), 8) if self.minutes else 8
        return max(usual // 2, 2) if self.validate_start else usual

    @property
    def budget(self) -> dict[str, float]:
        """The limits that are set."""
        return {name: getattr(self, name) for name in BUDGETS if getattr(self, name)}

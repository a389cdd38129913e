"""Default sizes for a corpus, a device and a budget. docs/training.md explains the rule.

The device's speed counts only under `minutes`, so any other budget always gets the same sizes.
"""

import bisect
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from jaxtyping import Int

from flax_transformer.config import BUDGETS, CLASSIC_FORM, T5_FORM, ModelConfig, settings_of
from flax_transformer.errors import InputError
from flax_transformer.jobs.request import Request, check_has_base

# Width, and layers in each stack.
SIZES = ((64, 2), (96, 2), (128, 2), (192, 3), (256, 3), (384, 4), (512, 6), (1024, 6))
THIN_UP_TO = 192  # these widths learn more in the time with a feed-forward of 2 × the width
RATES = {"adamw": 3e-3, "muon": 6.5e-3}  # at width 128
OWN_MODEL_RATE = 0.3  # for fine-tuning a model made here, as a share of the rate that it had
PRETRAINED_RATE = 2e-3  # for any other, as a share of its kernels' typical value
PRETRAINED: dict[str, Any] = {
    "optimizer": "adamw",
    "weight_decay": 0.01,
    "variation": 0.0,
    "label_smoothing": 0.0,  # T5 had none, and would spend a short run on flattening its logits
}
LORA = {"optimizer": "adamw", "lr": 1.5e-3, "weight_decay": 0.01}
FINE_TUNING_DROPOUT = 0.1  # at most, unless the base was trained here with more
FINE_TUNING_BATCH = 1024  # at least; on fewer tokens, moving the weights takes much of a step
INHERITED = ("optimizer", "inner_dropout", "variation", "weight_decay", "label_smoothing")
VARIATION = 0.15
CONCATENATION = 0.5
START_UP_SECONDS = 30
DEFAULT_EPOCHS = 20
BUILTIN_MINUTES = 2.5
WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # a Han character or kana counts as one


def with_budget(chosen: Mapping[str, Any], builtin: bool) -> dict[str, Any]:
    usual: dict[str, Any] = {"minutes": BUILTIN_MINUTES} if builtin else {"epochs": DEFAULT_EPOCHS}
    return dict(chosen) if chosen.keys() & BUDGETS else usual | dict(chosen)


def fine_tuning_settings(
    params: Mapping[str, Any], made_by: Request | None, chosen: Mapping[str, Any]
) -> dict[str, Any]:
    """`chosen`, with what follows from the base's weights, or from the run that made them."""
    from flax.traverse_util import flatten_dict

    before = (made_by and made_by.settings) or {}
    settings = PRETRAINED | {name: before[name] for name in INHERITED if name in before}
    settings["least_dropout"] = before.get("dropout", 0.0)
    if chosen.get("lora"):
        settings |= LORA
    elif made_by and before and not before.get("lora"):
        by_optimizer = (
            RATES[chosen.get("optimizer", before["optimizer"])] / RATES[before["optimizer"]]
        )
        share = 1 if made_by.init_from else OWN_MODEL_RATE
        settings["lr"] = _rounded(before["lr"] * share * by_optimizer)
    else:
        kernels = [each for path, each in flatten_dict(params).items() if path[-1] == "kernel"]
        settings["lr"] = _rounded(PRETRAINED_RATE * np.median([each.std() for each in kernels]))
    return settings | dict(chosen)


def default_vocab_size(
    text_bytes: int, sample: Sequence[str], chosen: Mapping[str, Any], flops_per_second: float
) -> int:
    """Enough text to learn each entry from, and enough compute for the output layer.

    Entries beyond the corpus's own words would be whole phrases, which do not generalise.
    """
    texts = sample[:: len(sample) // 100_000 * 2 + 1]  # an odd stride takes in both languages
    words = {word for text in texts for word in WORD.findall(text)}
    size = min(3 * math.sqrt(text_bytes), 300 + len(words), 32_000)
    if "minutes" in chosen:
        size = min(size, 2.5 * _flops(chosen["minutes"], flops_per_second) ** 0.25)
    return max(300, 100 * round(size / 100))


def default_settings(
    chosen: Mapping[str, Any],
    lengths: Int[np.ndarray, "pairs 2"],
    flops_per_second: float,
    fine_tuning: bool = False,
) -> dict[str, Any]:
    """`chosen`, which holds the vocabulary's sizes and a budget, with the rest filled in."""
    # This loads JAX, which the `data` command does without.
    from flax_transformer.model.counts import count_parameters, training_flops

    check_has_base(chosen, fine_tuning)
    corpus_tokens = int(lengths.sum(dtype=np.int64))
    sample = lengths[:: len(lengths) // 10_000 + 1]

    if "steps" not in chosen:
        counted = chosen.get("epochs", math.inf) * corpus_tokens
    elif "batch_pairs" in chosen:
        counted = chosen["steps"] * chosen["batch_pairs"] * corpus_tokens / len(lengths)
    else:
        counted = chosen["steps"] * chosen.get("batch_tokens", _batch_for_steps(chosen["steps"]))

    def tokens_seen(model: ModelConfig) -> float:
        if "minutes" not in chosen:
            return counted
        flops_per_token = training_flops(model, sample) / sample.sum()
        return min(counted, _flops(chosen["minutes"], flops_per_second) / flops_per_token)

    def too_large(model: ModelConfig) -> bool:
        epochs = tokens_seen(model) / corpus_tokens
        return count_parameters(model) > corpus_tokens * _parameters_per_token(epochs)

    form = {} if fine_tuning else _form(chosen)
    candidates = [_model(width, layers, form | dict(chosen)) for width, layers in SIZES]
    model = candidates[max(bisect.bisect_left(candidates, True, key=too_large) - 1, 0)]
    seen = tokens_seen(model)
    by_steps = "steps" in chosen and seen == counted
    batch = _batch_for_steps(chosen["steps"]) if by_steps else _batch_for_tokens(seen)
    batch = max(batch, FINE_TUNING_BATCH) if fine_tuning else batch
    optimizer = chosen.get("optimizer", "muon")
    dropout = _dropout(seen / corpus_tokens)
    if fine_tuning:  # a model learns under its own dropout, and much more would undo that
        dropout = max(min(dropout, FINE_TUNING_DROPOUT), chosen.get("least_dropout", 0.0))
    is_repeated = seen / corpus_tokens >= 10 and not (fine_tuning or chosen.get("batch_pairs"))
    length_ratio = float(sample[:, 1].sum() / sample[:, 0].sum())
    is_parallel = (
        chosen.get("translates", True) and 0.5 < length_ratio < 2
    )  # unlike labels or summaries
    defaults = form | {
        "embed_dim": model.embed_dim,
        "num_layers": model.num_layers,
        "num_heads": model.num_heads,
        "ff_dim": model.ff_dim,
        "dropout": dropout,
        "inner_dropout": 0.0,
        "output_ratio": max(2.0, round(1.5 * length_ratio, 1)),
        "longest_output": 8 * math.ceil(lengths[:, 1].max() / 8 + 1),
        "batch_tokens": min(batch, max(256, _power_of_2(corpus_tokens / 32))),
        "variation": VARIATION if chosen.get("translates", True) else 0.0,
        "concatenation": CONCATENATION if is_repeated and is_parallel else 0.0,
        "optimizer": optimizer,
        "weight_decay": 0.2 if dropout else 0.05,
        "lr": _rounded(RATES[optimizer] * (128 / model.embed_dim) ** 0.75),
    }
    # Decoding a pair costs about twice its training, so a new model's validation gets under 1%.
    # A fine-tuning sees few pairs, and must spend more to tell a gain from noise.
    pairs_seen = seen / corpus_tokens * len(lengths)
    if fine_tuning:
        defaults["valid_pairs"] = int(np.clip(pairs_seen / 20, 32, 1000))
    elif "minutes" in chosen:
        defaults["valid_pairs"] = int(np.clip(pairs_seen / 300, 64, 1000))
    return defaults | dict(chosen)


def default_keep_by(scored_pairs: int, corpus_pairs: int) -> str:
    """BLEU rests on matches of four words, which few pairs or a weak model leave to chance."""
    return "bleu" if scored_pairs >= 500 and corpus_pairs >= 20_000 else "chrf"


def default_no_repeat_ngram(targets: Sequence[Sequence[int]], corpus_pairs: int) -> int | None:
    """The shortest run of tokens that few of a sample of targets hold twice, as any loop does.

    The model of a small corpus loops more, so there the ban may rule out more true targets.
    """
    allowed = np.clip(250 / corpus_pairs, 0.001, 0.03) * len(targets)
    for n in range(4, 33):
        targets = [ids for ids in targets if _repeats(ids, n)]
        if len(targets) <= allowed:
            return n
    return None


def _repeats(ids: Sequence[int], n: int) -> bool:
    ngrams = [tuple(ids[start : start + n]) for start in range(len(ids) - n + 1)]
    return len(set(ngrams)) < len(ngrams)


def _form(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """T5's form, unless it would keep a choice from being exported that the classic one allows."""
    from flax_transformer.interop.stock import family_of

    def exports(form: dict[str, Any]) -> bool:
        settings = {**form, **chosen, "embed_dim": 2, "num_heads": 1}  # any sizes that fit
        with suppress(InputError):
            return bool(family_of(ModelConfig(**settings_of(ModelConfig, settings))))
        return False

    return CLASSIC_FORM if exports(CLASSIC_FORM) and not exports(T5_FORM) else T5_FORM


def _model(width: int, layers: int, chosen: Mapping[str, Any]) -> ModelConfig:
    if "num_heads" in chosen:
        width = math.ceil(width / chosen["num_heads"]) * chosen["num_heads"]
    width = chosen.get("embed_dim", width)
    wanted = 4 if width <= 256 else width // 64
    heads = max(count for count in range(1, wanted + 1) if width % count == 0)
    if "embed_dim" in chosen:
        layers = min(SIZES, key=lambda size: abs(size[0] - width))[1]
    sizes = {"embed_dim": width, "num_layers": layers, "num_heads": heads}
    if "embed_dim" not in chosen and width <= THIN_UP_TO:
        sizes["ff_dim"] = 2 * width
    if chosen.get("gated"):  # a gate is a third matrix, so two thirds have as many weights
        sizes["ff_dim"] = 16 * math.ceil(sizes.get("ff_dim", 4 * width) / 24)
    return ModelConfig(**sizes | settings_of(ModelConfig, chosen))


def _rounded(rate: Any) -> float:
    return float(f"{rate:.2g}")


def _flops(minutes: float, flops_per_second: float) -> float:
    seconds = 60 * minutes
    return max(seconds - START_UP_SECONDS, seconds / 2) * flops_per_second


def _batch_for_tokens(tokens: float) -> int:
    """Longer runs take both larger batches and more steps."""
    size = min(max(math.sqrt(tokens), 512), 65_536)
    unit = max(_power_of_2(size) // 4, 512)
    return unit * round(size / unit)


def _batch_for_steps(steps: int) -> int:
    return int(np.clip(_power_of_2(steps / 2), 1024, 16_384))


def _parameters_per_token(epochs: float) -> float:
    """For each of the corpus's. Repeats teach less and less, and too large a model memorises."""
    return min(epochs / 1.5, 1.1 * math.sqrt(epochs), 12)


def _dropout(epochs: float) -> float:
    """Dropout slows learning, and pays only once the corpus is repeated."""
    return 0.0 if epochs < 3 else 0.1 if epochs < 10 else 0.2 if epochs < 50 else 0.3


def _power_of_2(number: float) -> int:
    return 2 ** round(math.log2(number))

"""Code from elsewhere, which would show a mistake that both of our models share."""

import re
import warnings
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch

from flax_transformer.config import ModelConfig
from flax_transformer.interop.classic import novel_settings
from flax_transformer.parity.compiling import quick_jit
from flax_transformer.parity.record import record_torch
from flax_transformer.parity.report import Report
from flax_transformer.parity.twin.subject import Subject, computing_in, torch_device
from flax_transformer.parity.twin.tolerances import TOLERANCES, measure
from flax_transformer.parity.twin.training import RECIPE, STEPS
from flax_transformer.parity.twin.values import flax_values
from flax_transformer.training import schedule

# The parts of `torch.nn.Transformer` → ours.
PARTS = {
    "self_attn": "self_attention",
    "multihead_attn": "cross_attention",
    "out_proj": "output",
    "linear1": "feed_forward.expand",
    "linear2": "feed_forward.contract",
    "norm1": "self_residual.norm",
    "norm3": "feed_residual.norm",
}
SECOND_NORM = {"encoder": "feed_residual.norm", "decoder": "cross_residual.norm"}

TOLERANCE = TOLERANCES["value", "float64"]
IF_MEANT = (
    "Both of our models differ from it alike. If that is meant, make the change a setting "
    "whose default leaves the model as it was."
)


def check_torch_layers(subject: Subject) -> Report:
    """Each Flax layer's output, at real tokens, against `torch.nn.Transformer`'s."""
    if novel := novel_settings(subject.config):
        return _skipped("torch.nn.Transformer", f"it has no counterpart of {novel}")
    stock, ours = _stock_transformer(subject.config), subject.twin("float64").state_dict()
    table = {name: _our_names(name) for name in stock.state_dict()}
    in_layers = {name for name in ours if re.match(r"\w+\.(layers|norm)\.", name)}
    if odd := in_layers ^ {name for names in table.values() for name in names}:
        return _skipped("torch.nn.Transformer", f"only one of the two has the weight {min(odd)}")
    stock.load_state_dict({name: torch.cat([ours[each] for each in table[name]]) for name in table})

    (batch, _), in_flax = subject.batches(subject.sample), flax_values(subject, "float64")
    real = {"encoder": batch.src_segments > 0, "decoder": batch.tgt_segments > 0}
    tensor = partial(torch.tensor, device=torch_device())
    with torch.no_grad(), record_torch(stock) as calls:
        # Its masks are True where a key is hidden.
        stock(
            tensor(in_flax["encoder.positions"]),
            tensor(in_flax["decoder.positions"]),
            tgt_mask=tensor(~np.tri(batch.tgt.shape[1], dtype=bool)),
            src_key_padding_mask=tensor(~real["encoder"]),
            tgt_key_padding_mask=tensor(~real["decoder"]),
            memory_key_padding_mask=tensor(~real["encoder"]),
        )
    checks, what = [], "value, torch.nn.Transformer"
    for call in calls:
        if call.kind.startswith(("TransformerEncoder", "TransformerDecoder")):
            tokens = real[call.name.partition(".")[0]]
            both = in_flax[call.name][tokens], call.output[tokens]
            checks.append(measure(call.name, what, *both, TOLERANCE, IF_MEANT))
    return Report(checks)


def check_schedule() -> Report:
    """The rate of every step against `transformers`', whose own rises again after the last."""
    if not find_spec("transformers"):
        return _skipped("transformers' schedule", "transformers is not installed")
    from transformers import get_cosine_schedule_with_warmup

    checks = []
    for warmup_steps, num_cycles in (20, 0.5), (0, 0.5), (7, 1.5):
        recipe = replace(RECIPE, warmup=warmup_steps / STEPS, num_cycles=num_cycles)
        optimizer = torch.optim.SGD([torch.zeros(1)], recipe.lr)
        stock = get_cosine_schedule_with_warmup(optimizer, warmup_steps, STEPS, num_cycles)
        theirs = [recipe.lr * stock.lr_lambdas[0](step) for step in range(STEPS)]
        with computing_in("float64"):
            ours = quick_jit(schedule.learning_rate, 1)(np.arange(STEPS) / STEPS, recipe)
        place = f"schedule, warm-up {warmup_steps}, cycles {num_cycles}"
        checks.append(measure(place, "rate, transformers", ours, theirs, TOLERANCE))
    return Report(checks)


def _skipped(other: str, reason: str) -> Report:
    return Report([], [f"The comparison with {other} does not apply: {reason}."])


def _stock_transformer(config: ModelConfig) -> torch.nn.Transformer:
    """It stays in training mode, with no dropout: in eval mode it takes a fused shortcut."""
    with warnings.catch_warnings(action="ignore"):  # about a shortcut that it will not take
        stock = torch.nn.Transformer(
            config.embed_dim,
            config.num_heads,
            config.num_layers,
            config.decoder_layers,
            config.hidden_dim,
            dropout=0.0,
            activation=getattr(torch.nn.functional, config.activation),
            batch_first=True,
            norm_first=config.pre_norm,
        )
    if not config.has_final_norm:
        stock.encoder.norm = stock.decoder.norm = None
    return stock.to(torch_device(), torch.float64)


def _our_names(name: str) -> list[str]:
    """The weights of ours that one of `torch.nn.Transformer`'s holds, in order."""
    parts = PARTS | {"norm2": SECOND_NORM[name.partition(".")[0]]}
    name = ".".join(parts.get(part, part) for part in name.split("."))
    if "in_proj_" in name:
        return [name.replace("in_proj_", f"{each}.") for each in ("query", "key", "value")]
    return [name]

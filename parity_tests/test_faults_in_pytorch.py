"""Porting mistakes, planted in the twin. The stages run in order, and must name each first."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

from flax_transformer.interop.twin import Row
from flax_transformer.parity.twin.stages import stages
from parity_tests.settings import OPTIMISED_STAGES, subject_for, using
from torch_reference.decoding import search
from torch_reference.model import (
    attention,
    dropout,
    embeddings,
    feed_forward,
    layers,
    norm,
    positions,
    stacks,
    transformer,
)
from torch_reference.training import optimizer, step

FAULTS = []
FIRST_LAYER = "encoder.layers.0"
# A fault in the optimizer spoils every parameter, so what is compared there tells which it is.
FIRST_PARAMETER = "decoder.layers.0.cross_attention.key.weight"


def fault(place, what="value, float64", setting="default"):
    """Register a function that plants a mistake, with the check that must fail first."""

    def register(plant):
        case = pytest.param(plant, place, what, setting, id=plant.__name__, marks=using(setting))
        FAULTS.append(case)
        return plant

    return register


def wrap(patch, owner, name, wrapper):
    """Replace a function with `wrapper(original, *args)`."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args: wrapper(original, *args))


def norm_with_variance(patch, variance):
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (variance(x) + self.eps).sqrt() * self.weight + self.bias

    patch.setattr(norm.LayerNorm, "forward", forward)


def adamw_with(patch, **settings):
    wrap(patch, optimizer, "adamw", lambda real, model, c: real(model, replace(c, **settings)))


@fault("src_embedding.weight", "weight, round trip")
def embeddings_left_untied(patch):
    patch.setattr(transformer.Transformer, "tie_weights", lambda self: None)


@fault(f"{FIRST_LAYER}.self_attention.key")
def square_kernels_not_transposed(patch):
    def carry(real, row, tensor):
        return np.array(tensor) if len(set(row.flax_shape)) == 1 else real(row, tensor)

    wrap(patch, Row, "carry", carry)


@fault("encoder.positions.sum")
def embeddings_not_scaled(patch):
    patch.setattr(embeddings, "math", SimpleNamespace(sqrt=lambda width: 1))


def change_sinusoids(patch, change):
    real = embeddings.sinusoids
    patch.setitem(embeddings.FIXED_POSITIONS, "sinusoidal", lambda *args: change(real(*args)))


@fault("encoder.positions.sum")
def sines_and_cosines_in_halves(patch):
    change_sinusoids(patch, lambda table: torch.cat([table[:, 0::2], table[:, 1::2]], 1))


@fault("encoder.positions.sum")
def sinusoids_rounded_to_float32(patch):
    change_sinusoids(patch, torch.Tensor.float)


@fault("encoder.positions.table", setting="post-norm")
def positions_counted_from_one(patch):
    wrap(patch, transformer, "sentence_positions", lambda real, mask: real(mask) + 1)


@fault("encoder.positions.dropout")
def dropout_left_on(patch):
    patch.setattr(transformer.Transformer, "eval", lambda self: self)


@fault(f"{FIRST_LAYER}.self_residual.norm")
def flax_epsilon(patch):
    wrap(patch, norm.LayerNorm, "__init__", lambda real, self, width, _: real(self, width, 1e-6))


@fault(f"{FIRST_LAYER}.self_residual.norm")
def unbiased_variance(patch):
    norm_with_variance(patch, lambda x: x.var(-1, keepdim=True))


@fault(f"{FIRST_LAYER}.self_attention.scores")
def scores_scaled_by_the_whole_width(patch):
    patch.setattr(attention, "math", SimpleNamespace(sqrt=lambda head_dim: math.sqrt(4 * head_dim)))


@fault(f"{FIRST_LAYER}.self_attention.scores")
def heads_interleaved(patch):
    def split_heads(self, x):
        return x.reshape(*x.shape[:2], -1, self.num_heads).permute(0, 3, 1, 2)

    patch.setattr(attention.MultiHeadAttention, "split_heads", split_heads)


@fault(f"{FIRST_LAYER}.self_attention.mask")
def mask_polarity_reversed(patch):
    wrap(patch, transformer, "padding_mask", lambda real, *args: ~real(*args))


@fault(f"{FIRST_LAYER}.self_attention.softmax")
def minus_infinity_in_a_fully_masked_row(patch):
    def forward(self, scores, mask):
        return scores.masked_fill(~mask, -math.inf).softmax(-1)

    patch.setattr(attention.MaskedSoftmax, "forward", forward)


@fault(f"{FIRST_LAYER}.self_attention.softmax")
def mask_applied_after_softmax(patch):
    patch.setattr(attention.MaskedSoftmax, "forward", lambda _, x, mask: x.softmax(-1) * mask)


@fault(f"{FIRST_LAYER}.self_attention.heads")
def keys_used_as_values(patch):
    def project(real, *args):
        context = real(*args)
        return context._replace(values=context.keys)

    wrap(patch, attention.MultiHeadAttention, "project", project)


@fault(f"{FIRST_LAYER}.self_residual")
def residual_dropped(patch):
    patch.setattr(layers.Residual, "forward", lambda self, x, update: self.dropout(update))


@fault(f"{FIRST_LAYER}.feed_forward.activation", setting="post-norm")
def tanh_gelu(patch):
    patch.setitem(feed_forward.ACTIVATIONS, "gelu", torch.nn.GELU("tanh"))


@fault("decoder.layers.0.self_attention.mask")
def causal_mask_shows_the_next_token(patch):
    def causal_mask(length, device):
        return torch.ones(length, length, dtype=torch.bool, device=device).tril(1)

    patch.setattr(transformer, "causal_mask", causal_mask)


@fault("decoder.layers.0.self_attention.mask", setting="untied")
def start_token_masked_as_padding(patch):
    def features(self, src, tgt):
        real_tgt = self.real_tokens(tgt)
        real_tgt[:, 0] = True
        memory, positions = self.encode(src), transformer.sentence_positions(real_tgt)
        real_src, real_tgt = self.real_tokens(src), self.real_tokens(tgt)
        causal = transformer.causal_mask(tgt.shape[1], tgt.device)
        return self.decoder(
            self.tgt_embedding(tgt),
            positions,
            self.decoder.project(memory, transformer.sentence_positions(real_src)),
            transformer.padding_mask(real_tgt, real_tgt) & causal,
            transformer.padding_mask(real_tgt, real_src),
        )

    patch.setattr(transformer.Transformer, "features", features)


@fault("decoder.layers.0.cross_attention.mask")
def cross_attention_sees_padding(patch):
    def decode(real, self, memory, real_src, *rest):
        return real(self, memory, torch.ones_like(real_src), *rest)

    wrap(patch, transformer.Transformer, "decode", decode)


@fault("decoder.layers.1.cross_attention.scores", setting="post-norm")
def every_layer_given_the_first_layers_keys(patch):
    wrap(patch, stacks.Decoder, "project", lambda real, *args: real(*args)[:1] * 2)


@fault("logits", setting="post-norm")
def output_bias_forgotten(patch):
    patch.setattr(
        transformer.Transformer, "logits", lambda self, x: x @ self.tgt_embedding.weight.T
    )


@fault(f"{FIRST_LAYER}.self_residual.norm", setting="t5")
def rms_norm_takes_the_mean_away(patch):
    wrap(patch, norm.RMSNorm, "forward", lambda real, m, x: real(m, x - x.mean(-1, keepdim=True)))


@fault("encoder.relative.table", setting="t5")
def offsets_point_the_other_way(patch):
    wrap(patch, stacks, "offsets", lambda real, *args: -real(*args))


@fault("encoder.relative.table", setting="t5")
def buckets_never_widen(patch):
    patch.setattr(
        positions, "distance_buckets", lambda n, far: torch.arange(far + 1).clip(0, n - 1)
    )


@fault(f"{FIRST_LAYER}.self_attention.query.bias", "weight, round trip", "t5")
def attention_keeps_its_biases(patch):
    wrap(patch, layers, "make_attention", lambda real, config: real(replace(config, bias=True)))


@fault(f"{FIRST_LAYER}.feed_forward.activation", setting="rotary")
def the_wrong_half_of_the_gate_is_activated(patch):
    def forward(self, x):
        return self.contract(self.dropout(self.expand(x).relu() * self.gate(x)))

    patch.setattr(feed_forward.FeedForward, "forward", forward)


@fault(f"{FIRST_LAYER}.self_attention.scores", setting="rotary")
def rotary_turns_neighbouring_features(patch):
    def rotate(real, x, rotary):
        return real(torch.cat([x[..., 0::2], x[..., 1::2]], -1), rotary)

    wrap(patch, attention, "rotate", rotate)


@fault("decoder.layers.0.cross_attention.scores", setting="rotary")
def the_sources_keys_are_not_turned(patch):
    wrap(patch, stacks.Decoder, "project", lambda real, self, x, at: real(self, x, 0 * at))


@fault(f"{FIRST_LAYER}.self_attention.key_norm", setting="rotary")
def keys_are_normalised_after_they_are_turned(patch):
    def project(self, x, rotary):
        keys = self.key_norm(positions.rotate(self.split_heads(self.key(x)), rotary))
        return attention.KeyValues(keys, self.split_heads(self.value(x)))

    patch.setattr(attention.MultiHeadAttention, "project", project)


@fault("loss")
def smoothing_spread_over_the_wrong_tokens_only(patch):
    def summed_loss(real, logits, labels, mask, smoothing):
        vocab = logits.shape[-1]
        return real(logits, labels, mask, smoothing * vocab / (vocab - 1))

    wrap(patch, step, "summed_loss", summed_loss)


@fault("loss")
def loss_averaged_over_padding_too(patch):
    def mean_loss(model, batch, smoothing):
        logits = model(batch.src, batch.tgt).transpose(1, 2)
        return functional.cross_entropy(logits, batch.labels, label_smoothing=smoothing)

    patch.setattr(step, "mean_loss", mean_loss)


@fault("tgt_embedding.weight", "gradient, float64")
def tied_table_misses_the_outputs_gradient(patch):
    def logits(real, self, x):
        kernel = self.output_embedding.weight.detach().T
        return real(self, x).detach() + (x - x.detach()) @ kernel

    wrap(patch, transformer.Transformer, "logits", logits)


@fault("encoder.norm.weight", "gradient, float64")
def no_gradient_into_the_encoder(patch):
    wrap(patch, transformer.Transformer, "encode", lambda real, *args: real(*args).detach())


@fault("learning rate", "metric, 200 steps")
def schedule_one_step_ahead(patch):
    wrap(patch, step, "learning_rate", lambda real, at, c: real(at + 1 / c.steps, c))


@fault("learning rate", "metric, 200 steps")
def cosine_that_starts_with_the_warm_up(patch):
    def learning_rate(real, at, config):
        return real(at, config if at < config.warmup else replace(config, warmup=0))

    wrap(patch, step, "learning_rate", learning_rate)


@fault("gradient norm", "metric, 200 steps")
def gradients_never_zeroed(patch):
    patch.setattr(torch.optim.AdamW, "zero_grad", lambda self: None)


@fault(FIRST_PARAMETER, "first moment, 200 steps")
def clipping_adds_to_the_norm(patch):
    def clip_gradients(real, gradients, limit):
        size = real(gradients, 0)
        for gradient in gradients:
            gradient.mul_((limit / (size + 1e-6)).clamp(max=1))
        return size

    wrap(patch, step, "clip_gradients", clip_gradients)


@fault(FIRST_PARAMETER, "second moment, 200 steps")
def default_beta2(patch):
    adamw_with(patch, beta2=0.999)


@fault("decoder.layers.0.cross_attention.key.bias", "weight, 200 steps")
def optax_default_decay(patch):
    adamw_with(patch, weight_decay=1e-4)


@fault(FIRST_PARAMETER, "weight, 200 steps")
def default_adam_epsilon(patch):
    adamw_with(patch, adam_eps=1e-8)


@fault("decoder.layers.0.cross_attention.key.bias", "first moment, 200 steps")
def decay_added_to_the_gradient(patch):
    patch.setattr(torch.optim, "AdamW", torch.optim.Adam)


@fault("encoder.positions.dropout", "value, dropout")
def dropout_not_rescaled(patch):
    def forward(self, x):
        return x * self.keep_mask(x) if self.training and self.rate else x

    patch.setattr(dropout.Dropout, "forward", forward)


@fault("beam search, sentence 1", "tokens, float64", "untied")
def beam_ignores_the_length_penalty(patch):
    wrap(patch, search, "beam_search", lambda real, *args: real(*args[:-1], 1.0))


@pytest.mark.parametrize(("plant", "place", "what", "setting"), FAULTS)
def test_the_fault_is_named_first(plant, place, what, setting, monkeypatch):
    subject = subject_for(setting)
    plant(monkeypatch)
    reports = (run() for title, run in stages(subject).items() if title not in OPTIMISED_STAGES)
    first = next(filter(None, (report.first_difference for report in reports)))
    assert (first.name, first.what) == (place, what)

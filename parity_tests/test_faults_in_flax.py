"""Mistakes planted in the Flax model, and in both models at once.

Each needs programs of its own, so those that a late stage finds run that stage alone.
"""

import itertools
from dataclasses import asdict, dataclass, replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
import torch

from flax_transformer.config import ModelConfig
from flax_transformer.fast.search.cache import Cache
from flax_transformer.model import embeddings, feed_forward, layers, stacks, transformer
from flax_transformer.parity.twin import decoding, third_party, training, values
from flax_transformer.parity.twin.stages import run_stages
from parity_tests.settings import subject_for
from torch_reference.model import embeddings as twin_embeddings
from torch_reference.model import feed_forward as twin_feed_forward
from torch_reference.model import layers as twin_layers
from torch_reference.model import stacks as twin_stacks

FIRST_NORM = "encoder.layers.0.self_residual.norm"
UNUSED_LENGTHS = itertools.count(100)


def uncompiled(setting="default", **changes):
    """Settings that no other test has, so that no compiled program is shared with a sound model."""
    return subject_for(setting, num_layers=1, max_length=next(UNUSED_LENGTHS), **changes)


def first(report):
    difference = report.first_difference
    assert difference is not None
    return difference.name, difference.what


def use_norms(patch, in_flax, in_torch=None):
    for module in (embeddings, layers, stacks):
        patch.setattr(module, "make_norm", lambda config: in_flax())
    for module in (twin_embeddings, twin_layers, twin_stacks) if in_torch else ():
        patch.setattr(module, "make_norm", lambda config: in_torch(config.embed_dim))


def test_flax_default_epsilon(monkeypatch):
    use_norms(monkeypatch, nn.LayerNorm)
    assert first(run_stages(uncompiled())) == (FIRST_NORM, "value, float64")


def test_flax_default_gelu(monkeypatch):
    monkeypatch.setitem(feed_forward.ACTIVATIONS, "gelu", nn.gelu)
    place = "encoder.layers.0.feed_forward.activation"
    assert first(run_stages(uncompiled(activation="gelu"))) == (place, "value, float64")


def test_packed_sentences_see_each_other(monkeypatch):
    real = transformer.segment_mask
    monkeypatch.setattr(transformer, "segment_mask", lambda q, k: real(q > 0, k > 0))
    subject = uncompiled()
    values.check_values(subject, "float64").assert_ok()
    assert first(training.check_packed(subject, "float64")) == ("loss", "metric, packed float64")


def test_a_fused_kernel_that_ignores_the_packing_mask(monkeypatch):
    real = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda q, k, v, *_, **__: real(q, k, v))
    found = first(training.check_packed(uncompiled(), "float32", fused=True))
    assert found == ("loss", "metric, fused float32")


def test_positions_run_on_through_a_packed_row(monkeypatch):
    def positions(segments):
        return jnp.broadcast_to(jnp.arange(segments.shape[1]), segments.shape)

    monkeypatch.setattr(transformer, "sentence_positions", positions)
    found = first(training.check_packed(uncompiled(), "float64"))
    assert found == ("loss", "metric, packed float64")


def test_cache_that_never_advances(monkeypatch):
    real = Cache.write
    monkeypatch.setattr(Cache, "write", lambda it, *new: real(it._replace(next_slot=0), *new))
    assert first(decoding.check_decoding(uncompiled()))[0] == "greedy search, sentence 1"


def test_relative_positions_that_take_each_beam_for_a_step(monkeypatch):
    real = Cache.offsets
    monkeypatch.setattr(Cache, "offsets", lambda cache, beams: real(cache, 1))
    assert first(decoding.check_decoding(uncompiled("t5")))[0].startswith("beam search")


def test_a_mistake_in_both_models_is_left_to_the_third_party(monkeypatch):
    monkeypatch.setitem(feed_forward.ACTIVATIONS, "gelu", nn.gelu)
    monkeypatch.setitem(twin_feed_forward.ACTIVATIONS, "gelu", torch.nn.GELU("tanh"))
    subject = uncompiled(activation="gelu")
    values.check_values(subject, "float64").assert_ok()
    found = first(third_party.check_torch_layers(subject))
    assert found == ("encoder.layers.0", "value, torch.nn.Transformer")


def test_a_new_norm_in_one_model_only(monkeypatch):
    use_norms(monkeypatch, nn.RMSNorm)
    assert first(run_stages(uncompiled())) == (f"{FIRST_NORM}.bias", "weight, round trip")


def test_a_new_norm_with_each_frameworks_default_epsilon(monkeypatch):
    use_norms(monkeypatch, nn.RMSNorm, torch.nn.RMSNorm)
    assert first(run_stages(uncompiled())) == (FIRST_NORM, "value, float64")


@pytest.mark.slow
def test_a_new_norm_that_is_right_passes_and_the_report_says_what_did_not_apply(monkeypatch):
    use_norms(monkeypatch, nn.RMSNorm, lambda width: torch.nn.RMSNorm(width, eps=1e-6))
    report = run_stages(uncompiled())
    report.assert_ok()
    assert "torch.nn.Transformer does not apply: only one of the two has" in report.notes[-1]


def test_a_setting_that_the_third_party_lacks_is_named():
    @dataclass(frozen=True, kw_only=True)
    class Extended(ModelConfig):
        logit_cap: float = 0.0

    subject = subject_for("default")
    capped = replace(subject, config=Extended(**asdict(subject.config), logit_cap=30.0))
    report = third_party.check_torch_layers(capped)
    assert not report.checks and "no counterpart of logit_cap = 30.0" in report.notes[0]

"""What a CPU can check of other devices: that the programs lower for them, to the right calls."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import flax_transformer as ft
from flax_transformer.config import TrainConfig
from flax_transformer.data import Batch, train_tokenizer
from flax_transformer.data.directions import Direction, ValidationSet
from flax_transformer.decoding import buckets
from flax_transformer.devices import hardware
from flax_transformer.fast.search.continuous import (
    SearchShape,
    admit_and_search,
    search_continuously,
)
from flax_transformer.model.fast_paths import FastPaths
from flax_transformer.training import validation
from flax_transformer.training.step import blank_state, train_step

MODEL = ft.create_model(264, 264, embed_dim=32, num_layers=1, num_heads=2, inner_dropout=0.0)
PLATFORMS = ["cuda", "tpu"]


def count_donated(text):
    return len(re.findall(r"tf\.aliasing_output|jax\.buffer_donor", text))


@pytest.mark.parametrize("platform", PLATFORMS)
def test_the_bf16_step_lowers_with_narrow_products_and_donated_buffers(platform, monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91_000)
    fused = platform == "cuda"
    model = MODEL.clone(dtype=jnp.bfloat16, fast=FastPaths("cudnn" if fused else None))
    config = TrainConfig(optimizer="adamw")
    state, batch = blank_state(model, config), Batch(*[np.ones((4, 15), np.int32)] * 5)
    traced = train_step.trace(model, config, state, batch, np.float32(0))
    text = traced.lower(lowering_platforms=(platform,)).as_text()

    calls = re.findall(r"__cudnn\$fmha\w+", text)
    assert {name.endswith("Backward") for name in calls} == ({False, True} if fused else set())
    assert count_donated(text) == len(jax.tree.leaves(state))
    products = re.findall(r"dot_general.*: \((.*)\) -> (.*)", text)
    assert all(factors.count("bf16") == 2 for factors, _ in products)
    assert "tensor<60x264xf32>" in [result for _, result in products]  # the logits


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("beam", [1, 4])
def test_the_search_lowers_to_a_loop_over_a_donated_cache(platform, beam, random_params):
    def lower(*arguments):
        text = admit_and_search.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
        assert count_donated(text) == len(jax.tree.leaves(arguments[3]))
        assert "stablehlo.while" in text and "callback" not in text
        raise InterruptedError

    shape = SearchShape(4, 16, 24, beam)
    with pytest.raises(InterruptedError):
        search_continuously(MODEL, random_params(MODEL), [[5, 2]], [9], shape, program=lower)


def test_the_validation_loss_is_not_rounded_to_tf32_on_a_gpu(monkeypatch):
    pairs, seen = [("a", "b")], []
    tokenizers, valid = (
        {Direction(): train_tokenizer(pairs, 264)},
        ValidationSet("", Direction(), pairs),
    )
    validator = validation.Validator(MODEL, tokenizers, [valid], TrainConfig(valid_pairs=1))
    monkeypatch.setattr(hardware, "on_cpu", lambda: False)
    precision = jax.default_matmul_precision
    monkeypatch.setattr(validation, "_summed_loss", lambda *_: seen.append(precision.value) or 1)
    validator.scorers[0].loss({})
    assert seen == ["float32"]


def test_a_gpus_batches_are_sized_by_its_memory(monkeypatch):
    """4,096 short lines, for a model of opus-mt's size on a GPU of 16 GB."""
    model, shapes = ft.create_model(65_001, 65_001, max_length=512), []

    def record(model, params, sources, limits, shape, length_penalty, seeds):
        shapes.append(shape)
        return [[]] * len(sources)

    monkeypatch.setattr(hardware, "on_cpu", lambda: False)
    monkeypatch.setattr(hardware, "memory_bytes", lambda: 16e9)
    monkeypatch.setattr(buckets, "search_continuously", record)
    buckets.search_all(model, {}, [[5, 2]] * 4096, buckets.SearchConfig(beam=1))
    ((rows, width, room, *_),) = shapes
    cache = jax.eval_shape(lambda: model.empty_cache(rows, width, room))
    assert 2e9 < sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache)) < 4e9

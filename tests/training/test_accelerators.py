"""What a CPU can check of other devices: that the programs lower for them, to the right calls."""

import re

import jax
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import flax_transformer as ft
from flax_transformer.config import SearchConfig, TrainConfig
from flax_transformer.data import Batch
from flax_transformer.devices import hardware
from flax_transformer.devices.cards import CARDS
from flax_transformer.devices.hardware import Hardware
from flax_transformer.fast.model import FastTransformer
from flax_transformer.fast.search.buckets import search_shape
from flax_transformer.fast.search.continuous import (
    Query,
    SearchShape,
    admit_and_search,
    search_continuously,
    state_shapes,
)
from flax_transformer.fast.training import loss
from flax_transformer.fast.training.compiling import training_model
from flax_transformer.fast.training.step import StepPlan, train_step
from flax_transformer.training.state import blank_state

MODEL = ft.create_model(264, 264, embed_dim=32, num_layers=1, num_heads=2, inner_dropout=0.0)


def count_donated(text):
    return len(re.findall(r"tf\.aliasing_output|jax\.buffer_donor", text))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_bf16_step_lowers_with_narrow_products_and_donated_buffers(platform, monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91_000)
    fused = platform == "cuda"
    config = TrainConfig(optimizer="muon", fused_attention=fused)
    model = training_model(Hardware.of(CARDS["h100"]), MODEL.config, config)
    state, batch = blank_state(MODEL.config, config), Batch(*[np.ones((4, 15), np.int32)] * 5)
    traced = train_step.trace(StepPlan(model, config), state, batch, np.float32(0))
    text = traced.lower(lowering_platforms=(platform,)).as_text()

    calls = re.findall(r"__cudnn\$fmha\w+", text)
    assert {name.endswith("Backward") for name in calls} == ({False, True} if fused else set())
    assert count_donated(text) == len(jax.tree.leaves(state))
    assert text.count("optimization_barrier") == 2 * 5  # for each sublayer, forward and backward
    products = re.findall(r"dot_general.*: \((.*)\) -> (.*)", text)
    assert all(factors.count("bf16") == 2 for factors, _ in products)
    assert "tensor<60x264xf32>" in [result for _, result in products]  # the logits


@pytest.mark.parametrize(("platform", "beam"), [("cuda", 1), ("cuda", 4), ("tpu", 4)])
def test_the_search_lowers_to_a_loop_over_a_donated_cache(platform, beam, random_params):
    def lower(*arguments):
        text = admit_and_search.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
        assert count_donated(text) == len(jax.tree.leaves(arguments[3]))
        assert "stablehlo.while" in text and "callback" not in text
        raise InterruptedError

    shape, fast = SearchShape(4, 16, 24, beam), FastTransformer(MODEL.config)
    with pytest.raises(InterruptedError):
        search_continuously(fast, random_params(MODEL), [Query([5, 2], 9)], shape, program=lower)


def test_the_validation_loss_is_not_rounded_to_tf32_on_a_gpu(monkeypatch):
    seen, precision = [], jax.default_matmul_precision
    monkeypatch.setattr(hardware, "detect", lambda: Hardware.of(CARDS["h100"]))
    monkeypatch.setattr(loss, "_compiled_loss", lambda *_: seen.append(precision.value) or 1)
    loss.validation_loss(MODEL, {}, [Batch(*[np.ones((1, 2), np.int32)] * 5)], 0.1)
    assert seen == ["float32"]


def test_a_gpus_batches_are_sized_by_its_memory():
    """4,096 short lines, for a model of opus-mt's size on a GPU of 16 GB."""
    model, t4 = ft.create_model(65_001, 65_001, max_length=512), Hardware.of(CARDS["t4"])
    shape = search_shape(t4, model.config, SearchConfig(beam=1), 4096, 16, 512)
    ids = jax.ShapeDtypeStruct((1, 1), "int32")
    params = jax.eval_shape(model.init, jax.random.key(0), ids, ids)["params"]
    _, cache = state_shapes(FastTransformer(model.config), shape, params)
    assert 2e9 < sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache)) < 4e9

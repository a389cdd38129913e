"""Which precision a run takes, and that it keeps it."""

import re

import numpy as np
import pytest

import flax_transformer as ft
from flax_transformer import runs
from flax_transformer.config import SearchConfig, TrainConfig
from flax_transformer.data.packing import Shape
from flax_transformer.devices import hardware
from flax_transformer.fast.model import transposed_weights
from flax_transformer.fast.search.buckets import search_model
from flax_transformer.fast.search.continuous import (
    Query,
    SearchShape,
    admit_and_search,
    search_continuously,
)
from flax_transformer.fast.training.stepper import Stepper
from flax_transformer.model import Transformer
from flax_transformer.training.state import blank_state


@pytest.mark.parametrize(
    ("listing", "precision"),
    [
        ("flags\t\t: fpu avx2 avx512f avx512_vnni", "float32"),
        ("flags\t\t: fpu avx512_bf16 clzero", "bf16"),
        ("flags\t\t: amx_bf16 amx_tile", "bf16"),
        ("Features\t: fp asimd i8mm bf16 dgh", "bf16"),
        (None, "float32"),
    ],
)
def test_auto_follows_the_processors_flags(listing, precision, tmp_path, monkeypatch):
    monkeypatch.setenv("FLAX_TRANSFORMER_CPUINFO", str(tmp_path / "cpuinfo"))
    if listing:
        (tmp_path / "cpuinfo").write_text(listing)
    assert hardware.detect().precision("auto") == precision
    assert hardware.detect().precision("float32") == "float32"


def test_a_run_begun_in_float32_stays_so_on_a_processor_with_bf16(
    stopped, bf16_processor, assert_like_unbroken
):
    assert_like_unbroken(ft.train(out=stopped, resume=True, precision="auto"))
    with pytest.raises(ft.InputError, match=r"--precision bf16 \(was float32\)"):
        ft.train(out=stopped, resume=True, precision="bf16")


def test_a_run_in_bf16_records_that_and_has_nearly_the_losses_of_float32(
    recipe, unbroken, bf16_processor, tmp_path
):
    run = ft.train(out=tmp_path / "run", **recipe)
    assert runs.read_settings(run)["precision"] == "bf16"
    rounded, exact = ([row["loss"] for row in runs.read_metrics(it)] for it in (run, unbroken))
    assert rounded != exact
    np.testing.assert_allclose(rounded, exact, rtol=5e-3)
    assert ft.load(run).params["tgt_embedding"]["embedding"].dtype == np.float32


@pytest.fixture
def sizes(monkeypatch):
    monkeypatch.delenv("FLAX_TRANSFORMER_CPUINFO")
    if not hardware.cpu_has_bf16():
        pytest.skip("this processor has no bf16 units")
    return ft.create_model(512, 512, embed_dim=128, num_layers=1, output_vocab_size=384).config


def factors_of_products(compiled):
    """Attention's products are left out: they have four axes, and no weights."""
    program = compiled.as_text()
    types = dict(re.findall(r"%(\S+) = (\w+)\[", program))
    products = re.findall(r"= \w+\[\d+(?:,\d+){1,2}\]\S* dot\(%(\S+), %([^\s)]+)", program)
    return [(types[left], types[right]) for left, right in products]


def test_xla_widens_no_product_of_a_training_step(sizes):
    config, shape = TrainConfig(optimizer="muon"), Shape(8, 32, 32)
    stepper = Stepper(sizes, config, hardware.detect(), blank_state(sizes, config))
    stepper.compile(shape)
    # Three for each of 16 kernels and the output layer, and Muon's nine for each of three shapes.
    assert factors_of_products(stepper.compiled[shape]) == [("bf16", "bf16")] * 78


def test_xla_widens_no_product_of_a_search(sizes, random_params):
    params, search = random_params(Transformer(sizes)), SearchConfig(precision="auto")
    model = search_model(hardware.detect(), Transformer(sizes), search, 1, params)
    params = transposed_weights(model, params)

    def count(*arguments):
        compiled = admit_and_search.lower(*arguments).compile()
        assert factors_of_products(compiled) == [("bf16", "bf16")] * 17
        raise InterruptedError

    with pytest.raises(InterruptedError):
        search_continuously(
            model, params, [Query([5, 2], 9)], SearchShape(64, 16, 9, 4), program=count
        )

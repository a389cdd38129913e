"""A CPU's bf16 products against the twin in float32. They run on any processor."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import torch

from flax_transformer.fast import products
from flax_transformer.fast.model import FastPaths, transposed_weights
from flax_transformer.parity.compiling import quick_jit
from flax_transformer.parity.difference import relative_error
from flax_transformer.parity.twin import values
from flax_transformer.parity.twin.tolerances import TOLERANCES
from flax_transformer.training.muon import orthogonalize
from parity_tests.settings import subject_for
from torch_reference.training import muon as twin_muon

ROUNDED = FastPaths(bf16_products=True)
# Above the first, the factors were indeed rounded.
LEAST, MOST = TOLERANCES["gradient", "float32"], TOLERANCES["logits", "bf16"]


def worst_gradient(subject):
    checks = values.check_gradients(replace(subject, fast=ROUNDED), "float32").checks
    return max(check.error for check in checks if not check.name.endswith("key.bias"))


@pytest.mark.parametrize("setting", ["default", pytest.param("untied", marks=pytest.mark.slow)])
def test_every_gradient_agrees(setting):
    assert LEAST < worst_gradient(subject_for(setting, num_layers=1)) < MOST


def test_a_square_kernels_gradient_left_transposed_is_found(monkeypatch):
    def backward(factors, d_y):
        d_x, d_kernel = products._backward(factors, d_y)
        return d_x, d_kernel.T if d_kernel.shape == d_kernel.T.shape else d_kernel

    faulty = jax.custom_vjp(lambda x, kernel: products.bf16_matmul(x, kernel))
    faulty.defvjp(products._forward, backward)
    monkeypatch.setattr(products, "bf16_product", faulty)
    assert worst_gradient(subject_for("default", num_layers=1, max_length=99)) > MOST


@pytest.mark.parametrize("matmul", [products.bf16_matmul, products.tensor_core_matmul])
@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_muons_direction_agrees(shape, matmul):
    momenta = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    in_torch = torch.stack([twin_muon.orthogonalize(torch.tensor(each)) for each in momenta])
    in_flax = quick_jit(orthogonalize, 1)(momenta, matmul)
    assert LEAST < relative_error(in_flax, in_torch) < MOST


@pytest.mark.parametrize("setting", ["default", "post-norm", "untied"])
def test_the_logits_of_a_search_agree(setting):
    subject = subject_for(setting)
    model, params = replace(subject, fast=ROUNDED).flax("float32")
    batch, twin_batch = subject.batches(subject.sample)
    searching = model.clone(fast=replace(ROUNDED, transposed=True))
    weights = {"params": transposed_weights(model, params)}
    in_flax = quick_jit(searching.apply)(weights, batch.src, batch.tgt)
    in_torch = subject.twin("float32")(twin_batch.src, twin_batch.tgt)
    assert LEAST < relative_error(in_flax, in_torch) < MOST

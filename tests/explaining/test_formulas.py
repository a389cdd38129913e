"""Each line of a stage's formula, worked out as printed, gives the tensor that the page shows."""

from functools import partial

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import flax_transformer as ft
from flax_transformer.explaining.stages import describe_stages, record
from tests.plots.formulas import evaluate

SOURCE, READ, WRITTEN = [5, 9, 4, 7, 2], [0, 8, 3, 6], [8, 3, 6, 2]
HEADS, HEAD_WIDTH = 3, 4
FORMS = {
    "relative": {"positions": "relative", "norm": "rms", "activation": "silu", "gated": True},
    "post-norm": {"pre_norm": False, "activation": "relu", "embed_norm": True, "output_bias": True},
    "rotary": {"positions": "rotary", "qk_norm": True, "activation": "gelu", "gated": True},
}
FORMS["relative"] |= {"bias": False}
FORMS["rotary"] |= {"scale_embeddings": False}
LINEARS = {"q": "query", "k": "key", "v": "value", "o": "output"}
LINEARS |= {"1": "expand", "2": "contract", "_gate": "gate"}
SHOWN_AS = {"h": "norm", "Q": "query", "K": "key", "V": "value"}


def split(x):
    return x.reshape(len(x), HEADS, HEAD_WIDTH).swapaxes(0, 1)


def join(heads):
    return heads.swapaxes(0, 1).reshape(-1, HEADS * HEAD_WIDTH)


def rms_norm(scale, x):
    return join(split(x) / np.sqrt(np.mean(split(x) ** 2, -1, keepdims=True) + 1e-5) * scale)


def rotate(x):
    first, second = np.split(split(x), 2, -1)
    angles = np.arange(len(x))[:, None] / 10_000 ** np.array([0, 0.5])
    turned = (first + 1j * second) * np.exp(1j * angles)
    return join(np.concatenate([turned.real, turned.imag], -1))


def symbols_of(stage, weights, memory):
    """The values of the names that a stage's formula may use."""
    path, tensors = stage["path"], stage["tensors"]
    norm = {"norm": path, "positions": f"{path}.norm"}.get(path.split(".")[-1])
    norm = norm or path.rpartition("_")[0] + "_residual.norm"
    symbols = {
        "x": tensors.get("input"),
        "memory": memory,
        "scale": weights.get(f"{norm}.scale"),
        "bias": weights.get("output_bias" if path == "logits" else f"{norm}.bias"),
        "E": weights["tgt_embedding.embedding"],
        "token": SOURCE if path.startswith("encoder") else READ,
        "P": tensors.get("position vectors"),
        "position": slice(None),
        "join": join,
        "rotate": rotate,
    }
    for letter, name in LINEARS.items():
        symbols[f"W{letter}"] = weights.get(f"{path}.{name}.kernel")
        symbols[f"b{letter}"] = weights.get(f"{path}.{name}.bias")
    for term in stage["terms"]:
        if term.startswith("norm(x)"):
            printed = term.partition(": ")[2].removesuffix(".")
            symbols["norm"] = lambda x, printed=printed: evaluate(printed, **symbols | {"x": x})
    if attention := stage.get("attention"):
        symbols["mask"] = np.where(attention["mask"], 0, -np.inf)
        symbols["distance_bias"] = attention.get("bias")
    return symbols


@pytest.mark.parametrize("form", FORMS)
def test_each_printed_formula_gives_the_tensor_shown(form, random_params):
    model = ft.create_model(11, 11, embed_dim=12, num_heads=HEADS, num_layers=1, **FORMS[form])
    params = jax.device_get(random_params(model))
    weights = flatten_dict(params, sep=".")
    calls = jax.jit(record, static_argnums=0)(model, params, np.array([SOURCE]), np.array([READ]))
    stages = describe_stages(model, params, jax.device_get(calls), WRITTEN)["stages"]
    memory = [it for it in stages if it["path"].startswith("encoder")][-1]["tensors"]["result"]

    for stage in stages:
        symbols, shown = symbols_of(stage, weights, memory), dict(stage["tensors"])
        shown.setdefault("output", shown.get("contract"))
        if attention := stage.get("attention"):
            shown |= {"scores": attention["scores"] + symbols["mask"]}
            shown |= {"weights": attention["weights"]}
        assert stage["formula"][-1].startswith(("result = ", "logits = "))
        for line in stage["formula"]:
            name, formula = line.split(" = ")
            part = SHOWN_AS.get(name, name)
            scale = weights.get(f"{stage['path']}.{part}_norm.scale")
            found = evaluate(formula, rms_norm=partial(rms_norm, scale), **symbols)
            symbols[name] = split(found) if name in ("Q", "K", "V") else found
            found = found[:, stage["columns"]] if name == "logits" else found
            np.testing.assert_allclose(found, shown[part], atol=1e-4, err_msg=line)

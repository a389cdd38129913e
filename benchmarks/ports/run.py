"""Run the checker on each mutant of each right port: `python -m benchmarks.ports.run OUT.jsonl`.

The checker gets what hides faults best: PyTorch's starting weights, and a mask that hides nothing.
The truth owes nothing to it. Weights are copied by name, and both models run in float64 on random
weights and padded inputs of several sizes. Each result is saved at once, so a run can be resumed.
"""

import argparse
import inspect
import json
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import torch
from flax import nnx

from benchmarks.ports import originals, ports
from benchmarks.ports.mutants import Mutant, mutants
from flax_transformer import InputError
from flax_transformer.parity import compare_modules, transfer_weights

PORTS = ["Gated", "Attention", "Encoder", "Language", "Rotary", "Residual", "Modulated", "Mixer"]
PORTS += ["recurrent", "norms", "experts"]
SIZES = (1, 0.3, 0.1, 0.03, 3, 10) * 3  # of the weights and inputs, for each draw of the truth
CHANGED = 1e-4  # as a share of an output's largest magnitude


def original(name: str) -> torch.nn.Module:
    torch.manual_seed(0)
    return getattr(originals, name.title())().eval()


def example(name: str, random: np.random.Generator, size: float, padded: bool) -> list[np.ndarray]:
    lengths = np.array([5, 2, 4] if padded else [5, 5, 5])
    arrays = {
        "x": size * random.standard_normal((3, 5, originals.WIDTH), np.float32),
        "memory": size * random.standard_normal((3, 5, originals.WIDTH), np.float32),
        "images": size * random.standard_normal((2, 3, 8, 8), np.float32),
        "ids": random.integers(originals.VOCAB, size=(3, 5)),
        "keep": np.arange(5) < lengths[:, None],
    }
    return [arrays[key] for key in inspect.signature(original(name).forward).parameters]


@cache
def draw(name: str, seed: int) -> tuple[dict, list, list]:
    """Random weights and inputs, with PyTorch's outputs."""
    model, random, size = original(name).double(), np.random.default_rng(seed), SIZES[seed]
    weights = {}
    for key, tensor in model.state_dict().items():
        array = min(size, 1) * 0.5 * random.standard_normal(tensor.shape)
        weights[key] = np.asarray(np.abs(array) if key.endswith("var") else array)
    model.load_state_dict(jax.tree.map(torch.tensor, weights))
    inputs = example(name, random, size, padded=True)
    inputs = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs]
    outputs = jax.tree.leaves(model(*map(torch.tensor, inputs)))
    return weights, inputs, [output.detach().numpy() for output in outputs]


def build(name: str, source: str) -> tuple[Any, Any, Callable]:
    """The port as the checker takes it, the shapes of its variables, and a function to run it."""
    scope = dict(vars(ports))
    with warnings.catch_warnings(action="ignore"):  # of mutants that cannot run
        exec(compile(source, "mutant.py", "exec"), scope)
    port = scope[name]
    if inspect.isfunction(port):
        return port, {key: x.numpy() for key, x in original(name).state_dict().items()}, port
    if issubclass(port, eqx.Module):
        params, static = eqx.partition(port(jax.random.key(0)), eqx.is_array)

        def apply(params: Any, x: Any) -> Any:
            return jax.vmap(eqx.combine(params, static))(x)

        return apply, params, apply
    if issubclass(port, nn.Module):
        shapes = jax.eval_shape(port().init, jax.random.key(0), *draw(name, 0)[1])
        return port(), shapes, port().apply
    module = port(nnx.Rngs(0))
    definition, state = nnx.split(module)
    return module, state, lambda state, *inputs: nnx.merge(definition, state)(*inputs)


def by_name(shapes: Any, weights: dict[str, np.ndarray]) -> Any:
    """PyTorch's weights as the port's variables, the way a checkpoint loader would copy them."""

    def load(path: tuple, leaf: Any) -> Any:
        own = jax.tree_util.keystr(path, simple=True, separator=".")
        own = own.removeprefix("params.").removesuffix(".value")
        key = re.sub(r"(kernel|scale|embedding)$", "weight", own)
        array = weights[re.sub(r"(mean|var)$", r"running_\1", key)]
        array = array.transpose(*range(2, array.ndim), 1, 0) if own.endswith("kernel") else array
        if array.shape != leaf.shape:
            raise ValueError(f"{own} has another shape")
        return jax.numpy.asarray(array)

    return jax.tree.map_with_path(load, shapes)


def difference(name: str, shapes: Any, apply: Callable, seed: int) -> float:
    weights, inputs, expected = draw(name, seed)
    with jax.enable_x64(True):
        actual = jax.tree.leaves(apply(by_name(shapes, weights), *map(jax.numpy.asarray, inputs)))
    if [np.shape(array) for array in actual] != [array.shape for array in expected]:
        return np.inf
    gaps = [
        np.abs(np.asarray(a) - e) / np.abs(e).max() for a, e in zip(actual, expected, strict=True)
    ]
    if name == "Encoder":
        gaps[0] = gaps[0][inputs[1]]  # its first output means nothing at padded positions
    return float(np.nan_to_num(np.max([gap.max() for gap in gaps]), nan=np.inf))


@cache
def rounding(name: str, seed: int) -> float:
    """How far the right port is from PyTorch on this draw."""
    return difference(name, *build(name, right_source(name))[1:], seed)


def right_source(name: str) -> str:
    return inspect.getsource(getattr(ports, name))


def judge(name: str, source: str, diagnose: bool = False) -> dict[str, Any] | None:
    """The truth and the checker's answer, or None for a mutant that does not even run."""
    try:
        port, shapes, apply = build(name, source)
        gaps = ((difference(name, shapes, apply, n), n) for n in range(len(SIZES)))
        is_wrong = any(gap > max(CHANGED, 10 * rounding(name, n)) for gap, n in gaps)
    except Exception:
        return None
    model, inputs = original(name), example(name, np.random.default_rng(99), 1, padded=False)
    given = [shapes] if inspect.isfunction(port) else []
    with warnings.catch_warnings(action="ignore"):
        try:
            variables = transfer_weights(model, port, *given, *inputs)
        except InputError:
            return {"wrong": is_wrong, "answer": "refused"}
        first = compare_modules(model, port, variables, *inputs, diagnose=diagnose).first_difference
    result = {"wrong": is_wrong, "answer": "failed" if first else "passed"}
    return result | ({"place": first.name, "cause": first.cause} if first and diagnose else {})


def all_mutants() -> Iterator[tuple[str, Mutant]]:
    return ((name, mutant) for name in PORTS for mutant in mutants(right_source(name)))


def summary(results: list[dict]) -> str:
    counts = Counter((row["wrong"], row["answer"]) for row in results if "answer" in row)
    lines = [f"{counts.total()} mutants of {len(PORTS)} ports run"]
    for wrong, label in ((True, "change the results"), (False, "change nothing measurable")):
        answers = {answer: counts[wrong, answer] for answer in ("passed", "failed", "refused")}
        lines.append(f"{sum(answers.values())} {label}: {answers}")
    explained = [row for row in results if row.get("wrong") and "place" in row]
    in_layer = sum(row["place"] != "(model)" for row in explained)
    with_cause = sum(bool(row["cause"]) for row in explained)
    lines.append(
        f"{len(explained)} diagnosed: {in_layer} placed in a layer, {with_cause} with a cause"
    )
    passes = (row for row in results if row.get("wrong") and row["answer"] == "passed")
    return "\n".join([*lines, *(f"FALSE PASS: {row['mutant']}" for row in passes)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--limit", type=int, help="stop once this many mutants have run")
    parser.add_argument("--diagnose", type=float, default=0.12, help="the share to diagnose")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in PORTS:
        if judge(name, right_source(name)) != {"wrong": False, "answer": "passed"}:
            raise SystemExit(f"the right port {name} does not pass")
    with options.out.open("a+", encoding="utf-8") as file:
        file.seek(0)
        results = [json.loads(line) for line in file]
        chosen = list(all_mutants())
        Random(0).shuffle(chosen)  # so that a shorter run is a fair sample
        for n, (name, mutant) in list(enumerate(chosen))[len(results) :]:
            if sum("answer" in row for row in results) == options.limit:
                break
            result = judge(name, mutant.source, diagnose=Random(n).random() < options.diagnose)
            results.append(
                {"mutant": f"{name}, {mutant.change}", "kind": mutant.kind, **(result or {})}
            )
            print(json.dumps(results[-1]), file=file, flush=True)
    print(report := summary(results))
    raise SystemExit("FALSE PASS" in report)


if __name__ == "__main__":
    main()

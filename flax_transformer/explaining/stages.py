"""The stages of a forward pass, as the modules run them: tensors, formulas and lines of code."""

import ast
import inspect
import textwrap
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from flax_transformer.config import ModelConfig
from flax_transformer.errors import InputError
from flax_transformer.explaining.formulas import describe_formula
from flax_transformer.interop.twin import build_twin, torch_path
from flax_transformer.model.attention import MultiHeadAttention
from flax_transformer.model.embeddings import PositionalEncoding
from flax_transformer.model.positions import rotate
from flax_transformer.model.transformer import Transformer
from flax_transformer.model.weights import Params

ROOT = Path(__file__).parents[2]
UNSHOWN = ("dropout", "softmax", "expand", "gate", "table", "query_norm", "key_norm")


@jax.tree_util.register_dataclass
@dataclass
class Call:
    kind: type = field(metadata={"static": True})
    inputs: tuple[Any, ...]
    output: Any


Calls = dict[str, Call]  # by the module's path, in the order in which they return


def record(model: Transformer, params: Params, src: np.ndarray, tgt: np.ndarray) -> Calls:
    calls: Calls = OrderedDict()  # JAX would sort the keys of a plain dict

    def keep(method: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
        result, module = method(*args, **kwargs), context.module
        if context.method_name == "__call__":
            calls[".".join(module.path)] = Call(type(module), args, jax.tree.leaves(result)[0])
        return result

    with nn.intercept_methods(keep):
        model.apply({"params": params}, src, tgt)
    return calls


def describe_stages(
    model: Transformer, params: Params, calls: Calls, written: list[int]
) -> dict[str, Any]:
    """A stage is a part of a stack, or a layer's sublayer together with its residual."""
    errors, absence = _twin_errors(model.config, params, calls)
    members: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for path in calls:
        stack, *inner = path.split(".")
        if inner[:1] == ["relative"]:  # each attention shows its own share of that bias
            continue
        if inner and not inner[0].startswith("layers_"):
            members[stack, inner[0]].append(path)
        elif len(inner) > 1:  # `self_attention` goes with `self_residual`, and so on
            members[stack, inner[0], inner[1].partition("_")[0]].append(path)

    stages = []
    for key, paths in sorted(members.items(), key=lambda item: list(calls).index(item[1][-1])):
        main = next(path for path in paths if path.count(".") == len(key) - 1)
        stage = _stage(model.config, params, main, {path: calls[path] for path in paths})
        stages.append(stage | {"error": _worst(errors, paths)})
    columns = list(dict.fromkeys([*written, *calls[""].output[0].argmax(-1).tolist()]))
    logits = {
        "path": "logits",
        **describe_formula(model.config, "logits"),
        "tensors": {"input": calls["decoder"].output[0], "logits": calls[""].output[0][:, columns]},
        "code": [_code("transformer.py", "Transformer.logits", "Transformer.logits")],
        "error": _worst(errors, [""]),
        "columns": columns,
        "vocabulary": model.config.num_outputs,
    }
    return {"stages": [*stages, logits], "no_twin": absence}


def _worst(errors: dict[str, float], paths: list[str]) -> float | None:
    worst = max((errors[path] for path in paths if path in errors), default=np.inf)
    return worst if worst < np.inf else None  # JSON has no infinity


def _stage(config: ModelConfig, params: Params, main: str, calls: Calls) -> dict[str, Any]:
    """`main` is the path of the stage's own module. `calls` also holds its parts and residual."""
    call, last, name = calls[main], list(calls)[-1], main.rpartition(".")[2]
    tensors = {"input": calls[last].inputs[0][0]}
    if call.kind is PositionalEncoding:
        tensors = _embedding_tensors(config, params[main.partition(".")[0]].get(name, {}), call)
    for path, each in calls.items():
        part = path.rpartition(".")[2]
        if path == f"{main}.contract":
            tensors["hidden"] = each.inputs[0][0]
        if path not in (main, last) and part not in UNSHOWN:
            tensors[part] = each.output[0]
    if last == main or not config.pre_norm:
        tensors.pop("norm", None)  # a norm that comes last gives the result itself
    tensors["result"] = calls[last].output[0]

    kinds = dict.fromkeys([call.kind, *(each.kind for each in reversed(calls.values()))])
    code = [
        _code(file.name, f"{kind.__name__}.__call__", f"{kind.__name__}.forward")
        for kind in kinds
        if (file := Path(inspect.getfile(kind))).parent.name == "model"
        and file.name not in ("dropout.py", "linear.py")
    ]
    if call.kind is MultiHeadAttention:
        code.insert(1, _code("attention.py", *["MultiHeadAttention.attend"] * 2))
    stage = {"path": main, **describe_formula(config, name), "tensors": tensors, "code": code}
    if softmax := calls.get(f"{main}.softmax"):
        scores, mask = softmax.inputs
        attention = {"scores": scores[0], "mask": mask[0, 0], "weights": softmax.output[0]}
        _, context, _, _, rotary, *bias = call.inputs  # cross-attention is given no bias
        if bias and config.positions == "relative":
            attention["bias"] = bias[0]
        stage["attention"] = attention
        # The page multiplies these two, so they are shown after any norm and rotation.
        queries = tensors["query"].reshape(1, scores.shape[2], config.num_heads, -1).swapaxes(1, 2)
        queries = calls[f"{main}.query_norm"].output if config.qk_norm else queries
        for part, heads in ("query", rotate(queries, rotary)), ("key", context.keys):
            tensors[part] = np.asarray(heads)[0].swapaxes(0, 1).reshape(tensors[part].shape)
    return stage


def _embedding_tensors(config: ModelConfig, params: Params, call: Call) -> dict[str, Any]:
    embeddings, positions, _ = call.inputs
    if config.positions in ("rotary", "relative"):
        return {"embeddings": embeddings[0]}
    # The position vectors are what the module adds to zeros, before any norm.
    module = PositionalEncoding(replace(config, embed_norm=False))
    added = module.apply({"params": params}, np.zeros_like(embeddings), positions, train=False)
    return {"embeddings": embeddings[0], "position vectors": np.asarray(added)[0]}


def _code(file: str, flax_name: str, torch_name: str) -> dict[str, str]:
    """A function's body in both models. The files are read, since PyTorch may be missing."""

    def body(package: str, name: str) -> str:
        path = ROOT / package / "model" / file
        text = path.read_text(encoding="utf-8") if path.exists() else ""
        nodes: list[Any] = ast.parse(text).body
        for part in name.split("."):
            nodes = next((n.body for n in nodes if getattr(n, "name", "") == part), [])
        lines = text.splitlines()[nodes[0].lineno - 1 : nodes[-1].end_lineno] if nodes else []
        return textwrap.dedent("\n".join(lines))

    return {
        "title": f"{flax_name.removesuffix('.__call__')}, in model/{file}",
        "Flax": body("flax_transformer", flax_name),
        "PyTorch": body("torch_reference", torch_name),
    }


def _twin_errors(config: ModelConfig, params: Params, calls: Calls) -> tuple[dict[str, float], str]:
    """Each module's relative difference from the twin's, or else why there is no twin."""
    try:
        twin = build_twin(config, params)
    except InputError as error:
        return {}, str(error)
    import torch

    from flax_transformer.parity.difference import relative_error
    from flax_transformer.parity.record import record_torch

    with torch.no_grad(), record_torch(twin) as recorded:
        twin(*map(torch.tensor, calls[""].inputs))
    theirs = {call.name: call.output for call in recorded}
    pairs = {path: (call.output, theirs.get(torch_path(path))) for path, call in calls.items()}
    return {path: relative_error(*pair) for path, pair in pairs.items() if pair[1] is not None}, ""

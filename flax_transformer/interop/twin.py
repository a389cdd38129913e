"""Weights and Adam's moments, to and from the PyTorch twin, by one table.

Both directions are strict: a missing, extra or misshapen tensor is an error that names it.
Values are only renamed and transposed, so a round trip is exact.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict

from flax_transformer.config import ModelConfig, SavedConfig, SearchConfig
from flax_transformer.errors import InputError, require
from flax_transformer.model.weights import Params, check_shapes, parameter_shapes

if TYPE_CHECKING:
    import torch

    from torch_reference.model import Transformer as Twin

# A Flax parameter's last name → PyTorch's, and whether PyTorch stores the transpose.
# Any other name, such as `bias`, is the same on both sides.
RENAMED = {
    "kernel": ("weight", True),
    "embedding": ("weight", False),
    "scale": ("weight", False),
}


class Row(NamedTuple):
    flax_name: str
    torch_name: str
    flax_shape: tuple[int, ...]
    transposed: bool

    @property
    def torch_shape(self) -> tuple[int, ...]:
        return self.flax_shape[::-1] if self.transposed else self.flax_shape

    def carry(self, tensor: Any) -> np.ndarray:
        """In the other side's layout. It is a copy, so training one side leaves the other alone."""
        array = np.asarray(tensor)
        return np.array(array.T if self.transposed else array, order="C")


def torch_path(flax_path: str) -> str:
    """Flax numbers the items of a list `layers_0`, and PyTorch `layers.0`."""
    return re.sub(r"\blayers_(\d+)", r"layers.\1", flax_path)


@lru_cache(maxsize=32)
def weight_table(config: ModelConfig) -> tuple[Row, ...]:
    """A row for each parameter of the Flax model. A tied table has one row."""
    return table_for(parameter_shapes(config))


def table_for(shapes: Mapping[str, tuple[int, ...]]) -> tuple[Row, ...]:
    """The rows for any module made of the model's parts, given its parameters' Flax names."""
    rows = []
    for name, shape in shapes.items():
        *modules, leaf = name.split(".")
        renamed, transposed = RENAMED.get(leaf, (leaf, False))
        rows.append(Row(name, torch_path(".".join([*modules, renamed])), shape, transposed))
    return tuple(rows)


def to_torch(config: ModelConfig, params: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Contiguous arrays under the twin's names, for Flax weights, gradients or moments."""
    table, flat = weight_table(config), flatten_dict(dict(params), sep=".")
    check_shapes(flat, parameter_shapes(config), "the Flax weights")
    return {row.torch_name: row.carry(flat[row.flax_name]) for row in table}


def from_torch(config: ModelConfig, tensors: Mapping[str, Any]) -> Params:
    """Nested Flax parameters from tensors or arrays under the twin's names.

    A tied table may come once, as in a saved file, or under each name, as in a `state_dict`.
    """
    table = weight_table(config)
    arrays = {name: to_numpy(tensor) for name, tensor in tensors.items()}
    tied = {"output": config.tie_embeddings, "src": config.shares_source_embedding}
    aliases = [f"{side}_embedding.weight" for side, is_tied in tied.items() if is_tied]
    copies = {name: arrays.pop(name) for name in aliases if name in arrays}
    check_shapes(arrays, {row.torch_name: row.torch_shape for row in table}, "the PyTorch weights")
    for name, copy in copies.items():
        if not np.array_equal(copy, arrays["tgt_embedding.weight"], equal_nan=True):
            raise InputError(
                f"{name} differs from tgt_embedding.weight, but the settings tie them; "
                "call tie_weights() or set tie_embeddings to false"
            )
    flat = {row.flax_name: row.carry(arrays[row.torch_name]) for row in table}
    return unflatten_dict(flat, sep=".")


def build_twin(
    config: ModelConfig,
    params: Mapping[str, Any],
    device: str = "cpu",
    search: SearchConfig | None = None,
) -> "Twin":
    """The twin of a Flax model, in eval mode and in the precision of `params`."""
    require("torch", "the PyTorch twin", "torch")
    import torch

    from torch_reference import create_model

    wide = any(leaf.dtype == np.float64 for leaf in jax.tree.leaves(params))
    dtype = torch.float64 if wide else torch.float32
    try:
        twin = create_model(
            **SavedConfig(config, search or SearchConfig()).table(), device=device, dtype=dtype
        )
    except TypeError as error:
        raise InputError(
            f"the twin does not take the Flax model's settings ({error}); "
            "torch_reference/config.py must declare the same ones"
        ) from error
    load_weights(twin, config, params)
    return twin.eval()


def load_weights(twin: "torch.nn.Module", config: ModelConfig, params: Mapping[str, Any]) -> None:
    """Overwrite the twin's weights with those of a Flax model."""
    import torch

    arrays, parameters = to_torch(config, params), _parameters(twin, config)
    with torch.no_grad():
        for name, parameter in parameters.items():
            parameter.copy_(torch.from_numpy(arrays[name]))


def moments_to_torch(
    config: ModelConfig,
    adam: optax.ScaleByAdamState,
    twin: "torch.nn.Module",
    optimizer: "torch.optim.Optimizer",
) -> None:
    """Make PyTorch's `optimizer` go on from where optax's Adam stands."""
    import torch

    first, second = to_torch(config, adam.mu), to_torch(config, adam.nu)  # type: ignore[arg-type]
    for name, parameter in _parameters(twin, config).items():
        optimizer.state[parameter] = {
            "step": torch.tensor(float(adam.count)),
            "exp_avg": torch.from_numpy(first[name]).to(parameter),
            "exp_avg_sq": torch.from_numpy(second[name]).to(parameter),
        }


def moments_from_torch(
    config: ModelConfig, twin: "torch.nn.Module", optimizer: "torch.optim.Optimizer"
) -> optax.ScaleByAdamState:
    """The state of PyTorch's Adam or AdamW, as optax keeps it."""
    states = {name: optimizer.state.get(each) for name, each in twin.named_parameters()}
    for name, state in states.items():
        if not state:
            raise InputError(f"the optimizer has no moments for {name}; take a step with it first")

    def gather(key: str) -> dict[str, Any]:
        return {name: state[key] for name, state in states.items() if state}

    return optax.ScaleByAdamState(
        count=np.asarray(int(max(gather("step").values())), np.int32),  # type: ignore[arg-type]
        mu=from_torch(config, gather("exp_avg")),
        nu=from_torch(config, gather("exp_avg_sq")),
    )


def _parameters(twin: "torch.nn.Module", config: ModelConfig) -> dict[str, Any]:
    parameters = dict(twin.named_parameters())
    shapes = {row.torch_name: row.torch_shape for row in weight_table(config)}
    check_shapes(parameters, shapes, "the twin's weights")
    return parameters


def to_numpy(tensor: Any) -> np.ndarray:
    """The values of a PyTorch, JAX or NumPy array; half precision widens to float32."""
    if hasattr(tensor, "detach"):
        narrow = tensor.is_floating_point() and tensor.element_size() < 4
        return (tensor.float() if narrow else tensor).numpy(force=True)
    array = np.asarray(tensor)
    return array.astype(np.float32) if array.dtype.name in ("bfloat16", "float16") else array

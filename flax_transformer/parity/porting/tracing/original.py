"""Run the PyTorch module on any weights and inputs, and leave it as it was."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
import torch
from torch.backends import mha

from flax_transformer.errors import InputError
from flax_transformer.parity.porting.tracing.graph import is_inexact, widen
from flax_transformer.parity.porting.tracing.trace import Draw, Dropout, Overrides, Trace
from flax_transformer.parity.record import is_array, named_arrays, to_numpy

ROOT = "(model)"  # the name of the module itself in a report
_CHANNELS_FIRST = ("conv", "pool", "batch_norm", "group_norm", "instance_norm", "interpolate")


class Stop(Exception):
    """Raised by a watcher to end a run early."""


class Original:
    """The PyTorch module, with its weights and its example inputs as float64 arrays."""

    def __init__(self, module: Any, args: tuple, kwargs: Mapping, training: bool = False) -> None:
        if not isinstance(module, torch.nn.Module):
            raise InputError(
                "the first argument must be a torch.nn.Module, but is a "
                f"{type(module).__name__}; pass the PyTorch module first and the Flax module second"
            )
        self.module, self.training = module, training
        self.batch_statistics = False
        self.parameters = dict(module.named_parameters())
        self.tensors = self.parameters | dict(module.named_buffers())
        self.weights = {name: widen(to_numpy(tensor)) for name, tensor in self.tensors.items()}
        self.arguments = (args, dict(kwargs))
        self.inputs = [widen(to_numpy(x)) for x in jax.tree.leaves(self.arguments) if is_array(x)]
        self.draw: Draw = without_dropout if training else None
        trace = self._first_trace()
        if not trace.outputs:
            raise InputError("the PyTorch module returns no tensor, so there is nothing to compare")
        # One array may be passed as several arguments. The trials vary them, so note that now.
        self.contents = [hash(array.tobytes()) for array in self.inputs]
        self.has_channels = any(word in op.name for op in trace.ops for word in _CHANNELS_FIRST)

    @cached_property
    def trace(self) -> Trace:
        return self.run()

    @property
    def outputs(self) -> dict[str, np.ndarray]:
        """The arrays in the module's result, by their paths."""
        return {name: to_numpy(tensor) for name, tensor in self.trace.outputs.items()}

    def but(self, **changes: Any) -> "Original":
        """The same module with other `weights`, `inputs` or other attributes."""
        other = copy(self)
        vars(other).pop("trace", None)
        vars(other).update(changes)
        return other

    def _first_trace(self) -> Trace:
        try:
            return self.trace
        except Exception as error:
            self.inputs = [np.moveaxis(x, -1, 1) if is_image(x) else x for x in self.inputs]
            with suppress(Exception):  # images may have been given with their channels last
                return self.trace
            raise InputError(
                f"the PyTorch module fails on these inputs ({type(error).__name__}: {error}); pass "
                "inputs that it accepts, and put arguments that only the port takes in flax_kwargs"
            ) from error

    def run(
        self,
        overrides: Overrides | None = None,
        watch: Callable[..., Any] | None = None,
        gradients: bool = False,
        dtype: torch.dtype = torch.float64,
        loss: Callable[[Any], Any] | None = None,
    ) -> Trace:
        """Trace one forward pass.

        `watch(trace, name, args, result)` may replace each submodule's result. With
        `loss`, the trace's one output is that function of the module's result.
        """
        is_double = any(tensor.dtype == torch.float64 for tensor in self.parameters.values())
        shown = torch.float64 if is_double else torch.float32
        trace = Trace(overrides or {}, dtype, shown, self.draw)

        def stand_in(key: str | int, array: np.ndarray) -> torch.Tensor:
            tensor = trace.leaves[key] = trace.cast(to_tensor(array))
            is_buffer = key in self.tensors and key not in self.parameters
            tensor.requires_grad_(gradients and not is_buffer and array.dtype.kind in "fc")
            # The module may write to its inputs and its buffers.
            return tensor if key in self.parameters else tensor.clone()

        def finish(name: str, child: torch.nn.Module, args: tuple, result: Any) -> Any:
            trace.dropouts = [earlier or name or ROOT for earlier in trace.dropouts]
            if "Drop" in type(child).__name__ and id(result) in trace.numbers:
                trace.idle_dropouts.append((name, trace.numbers[id(result)]))
            return watch(trace, name, args, result) if watch else None

        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(gradients))
            weights = {name: stand_in(name, array) for name, array in self.weights.items()}
            inputs = [stand_in(n, array) for n, array in enumerate(self.inputs)]
            trace.weights = {trace.value(tensor): name for name, tensor in weights.items()}
            trace.inputs = [trace.value(tensor) for tensor in inputs]
            given = iter(inputs)
            args, kwargs = jax.tree.map(lambda x: next(given) if is_array(x) else x, self.arguments)
            stack.enter_context(torch.random.fork_rng(devices=[]))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(dtype)
            # The fused attention would skip the hooks.
            stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            stack.enter_context(self._holding(weights))
            for name, child in self.module.named_modules():
                stack.enter_context(child.register_forward_hook(partial(finish, name)))
            with suppress(Stop), trace:
                result = self.module(*args, **kwargs)
                trace.output_fields = field_paths(result)
                if type(result) is tuple:  # a plain number is an output too
                    result = tuple(torch.tensor(x) if type(x) is float else x for x in result)
                for path, array in named_arrays(loss(result) if loss else result):
                    # The copy makes a weight that is returned as it is count as used.
                    trace.outputs[path] = array.clone() if torch.is_tensor(array) else array
        return trace

    @contextmanager
    def _holding(self, weights: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Give the module these tensors and the wanted mode. Afterwards, undo all changes to it."""
        stand_ins = {id(self.tensors[name]): tensor for name, tensor in weights.items()}
        saved = [(module, dict(vars(module))) for module in self.module.modules()]
        # A layer that was set to evaluation inside a training model is meant to stay so.
        train_all = self.training and not self.module.training
        try:
            for module, _ in saved:
                may_train = self.training or (self.batch_statistics and is_batch_norm(module))
                vars(module)["training"] = train_all or (module.training and may_train)
                for table in ("_parameters", "_buffers"):
                    own = vars(module)[table].items()
                    vars(module)[table] = {key: stand_ins.get(id(t), t) for key, t in own}
            yield
        finally:
            for module, attributes in saved:
                vars(module).clear()
                vars(module).update(attributes)


def field_paths(result: Any) -> dict[str, str]:
    """For each position in a named tuple, the path that it would have in a dictionary."""
    return {f"[{n}]": f"[{field!r}]" for n, field in enumerate(getattr(result, "_fields", ()))}


def without_dropout(request: Dropout) -> np.ndarray:
    """The mask that cancels dropout's own rescaling, and so leaves its input as it is."""
    return np.full(request.shape, 1 - request.rate)


def to_tensor(array: Any) -> torch.Tensor:
    tensor = torch.from_numpy(np.require(to_numpy(array), requirements=["C", "W"]))
    is_index = tensor.dtype in (torch.int16, torch.int32, torch.uint16, torch.uint32)
    return tensor.long() if is_index else tensor


def is_batch_norm(module: torch.nn.Module) -> bool:
    return hasattr(module, "running_mean")


def is_statistic(name: str) -> bool:
    return name.endswith(("running_mean", "running_var"))


def is_image(array: Any) -> bool:
    """Whether an input could have an axis of channels."""
    return array.ndim >= 3 and (is_inexact(array) or array.dtype == "uint8")

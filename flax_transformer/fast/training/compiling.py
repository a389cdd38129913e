"""Choosing the form of the step that suits the hardware, and compiling it."""

from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flax_transformer.config import ModelConfig, TrainConfig
from flax_transformer.data.batches import Batch
from flax_transformer.data.packing import Shape
from flax_transformer.devices.hardware import Hardware
from flax_transformer.devices.memory import check_fits
from flax_transformer.devices.mesh import Placement
from flax_transformer.errors import warn
from flax_transformer.fast.attention import Kernel, fused_attention
from flax_transformer.fast.model import FastPaths, FastTransformer
from flax_transformer.fast.training.memory import LESS_MEMORY, forms_to_try
from flax_transformer.fast.training.step import StepPlan, train_step
from flax_transformer.model.weights import Params
from flax_transformer.training.state import TrainState

# This leaves a CPU's products to Eigen, which is faster at small ones in float32.
EIGEN_PRODUCTS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
EIGEN_UP_TO = 128  # the model's width
BF16_TOLERANCE = 0.1


def training_model(
    hardware: Hardware, model: ModelConfig, config: TrainConfig, remat: bool = False
) -> FastTransformer:
    """The model with the precision and the fast paths that suit the hardware."""
    fused = config.fused_attention and hardware.has_cudnn(config.precision, model.head_width)
    fast = FastPaths(
        kernel="cudnn" if fused else None,
        remat=remat,
        bf16_products=hardware.rounds_products(config.precision),
        laid_out=hardware.on_cpu and model.embed_dim > EIGEN_UP_TO,
        barriers=not hardware.on_cpu,
    )
    return FastTransformer(model, hardware.dtype(config.precision), fast)


def compiler_options(hardware: Hardware, model: FastTransformer) -> dict[str, Any]:
    is_small = hardware.on_cpu and model.config.embed_dim <= EIGEN_UP_TO
    return EIGEN_PRODUCTS if is_small and not model.fast.bf16_products else {}


def compile_step(
    hardware: Hardware,
    model: ModelConfig,
    config: TrainConfig,
    placement: Placement,
    shape: Shape,
    state: TrainState,
    frozen: Params | None = None,
) -> tuple[StepPlan, jax.stages.Compiled]:
    """The fastest step that fits the memory. Only the arrays' shapes and layouts are read."""
    widths = shape.source, shape.target, shape.target, shape.source, shape.target
    rows = partial(jax.ShapeDtypeStruct, dtype=np.int32, sharding=placement.by_rows)
    batch = Batch(*(rows((shape.rows, width)) for width in widths))
    for remat, pieces, _ in forms_to_try(hardware, model, config, shape):
        fast = training_model(hardware, model, config, remat)
        plan = StepPlan(fast, config, placement if hardware.count > 1 else None, pieces)
        lowered = train_step.lower(plan, state, batch, np.float32(0), frozen)
        program = lowered.compile(compiler_options(hardware, fast))
        if bytes_needed(program) <= hardware.memory:
            break
    check_fits(bytes_needed(program), LESS_MEMORY, hardware.memory)
    return plan, program


def bytes_needed(program: jax.stages.Compiled) -> int:
    """On each device, by the compiler's count. The results overwrite the arguments."""
    memory = program.memory_analysis()
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes if memory else 0


@cache
def kernel_works(kernel: Kernel, config: ModelConfig, queries: int, keys: int) -> bool:
    """Whether the kernel runs on this device, and finds the same gradients as XLA's own code.

    It is tried on its own, on two rows, so that no other failure of a step is blamed on it.
    """
    rng, heads = np.random.default_rng(0), config.num_heads
    shapes = [(2, heads, length, config.head_width) for length in (queries, keys, keys)]
    arrays: list[Any] = [jnp.asarray(rng.normal(size=shape), jnp.bfloat16) for shape in shapes]
    relative = config.positions == "relative"
    arrays.append(rng.normal(size=(heads, queries, keys)) if relative else None)
    mask = jnp.asarray(rng.random((2, queries, keys)) < 0.5)

    @partial(jax.jit, static_argnames="kernel")
    @jax.grad
    def gradients(arrays: list[Any], kernel: Kernel) -> Any:
        q, k, v, bias = arrays
        return jnp.square(fused_attention(q, k, v, mask, bias, kernel).astype(jnp.float32)).sum()

    def agree(found: Any, wanted: Any) -> bool:
        found, wanted = np.float32(found), np.float32(wanted)
        return bool(np.linalg.norm(found - wanted) <= BF16_TOLERANCE * np.linalg.norm(wanted))

    wanted = gradients(arrays, kernel="xla")
    try:
        if jax.tree.all(jax.tree.map(agree, gradients(arrays, kernel=kernel), wanted)):
            return True
        cause = "its gradients are wrong"
    except (RuntimeError, ValueError) as error:
        cause = str(error).strip().rpartition("\n")[2][:200]
    warn(f"cuDNN's attention does not work here ({cause}); using our own")
    return False

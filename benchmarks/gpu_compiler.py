"""XLA's GPU compiler on a machine with no GPU, and what can be read off its programs."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies
from jax.extend.core import Jaxpr, jaxprs_in_params

from flax_transformer.devices.cards import CARDS


class Chip(NamedTuple):
    """What the compiler must know of a card, by NVIDIA's specifications."""

    capability: tuple[int, int]
    multiprocessors: int
    lanes: int  # of float32, in each multiprocessor
    threads: int  # in each multiprocessor
    shared_kb: tuple[int, int]  # for each multiprocessor, and at most for one block
    cache_mb: int
    gb_per_second: int
    ghz: float


CHIPS = {
    "t4": Chip((7, 5), 40, 64, 1024, (64, 64), 4, 320, 1.59),
    "l4": Chip((8, 9), 58, 128, 1536, (100, 99), 48, 300, 2.04),
    "h100": Chip((9, 0), 132, 128, 2048, (228, 227), 50, 3350, 1.98),
}
BYTES = {"bf16": 2, "f32": 4, "s32": 4, "u32": 4}
COLLECTIVE = re.compile(
    r"= (.+?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(-start)?\("
)


def stand_in_devices(card: str, count: int) -> list[Any]:
    """Devices that programs can be compiled for, but not run on."""
    chip = CHIPS[card]
    major, minor = chip.capability
    extension = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    capability = f"major: {major} minor: {minor} feature_extension: {extension}"
    limits = {
        "cuda_compute_capability": f"{{{capability}}}",
        "core_count": chip.multiprocessors,
        "fpus_per_core": chip.lanes,
        "clock_rate_ghz": chip.ghz,
        "device_memory_size": int((CARDS[card].memory_gb or 0) * 2**30),
        "memory_bandwidth": chip.gb_per_second * 10**9,
        "l2_cache_size": chip.cache_mb * 2**20,
        "shared_memory_per_core": chip.shared_kb[0] * 1024,
        "shared_memory_per_block_optin": chip.shared_kb[1] * 1024,
        "shared_memory_per_block": 48 * 1024,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "threads_per_core_limit": chip.threads,
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    described = " ".join(f"{name}: {value}" for name, value in limits.items())
    target = (
        f'platform_name: "CUDA" device_description_str: "{CARDS[card].name}" '
        "runtime_version {major: 13} dnn_version_info {major: 9 minor: 12} "
        f"gpu_device_info {{{described}}}"
    )
    layout = f"1x1x{count}"  # partitions, hosts, and devices on each
    return topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=layout
    ).devices


class Transfer(NamedTuple):
    """The result of a collective, on each device."""

    kind: str
    dtype: str
    size: int  # in bytes
    in_loop: bool


def transfers(program: str) -> Iterator[Transfer]:
    """From a compiled program's text."""
    loops = set(re.findall(r"body=(%[\w.-]+)", program))
    for computation in program.split("\n\n"):
        in_loop = computation.strip().partition(" ")[0] in loops
        for results, kind, is_async in COLLECTIVE.findall(computation):
            arrays = re.findall(r"(\w+)\[([\d,]*)\]", results)
            if is_async and kind != "all-reduce":  # the others list their operands first
                arrays = arrays[len(arrays) // 2 :]
            for dtype, shape in arrays:
                count = math.prod(int(side) for side in shape.split(",") if side)
                yield Transfer(kind, dtype, count * BYTES[dtype], in_loop)


def cudnn_attentions(program: str) -> int:
    """How many attentions are differentiated by cuDNN."""
    return len(re.findall(r'custom_call_target="__cudnn\$fmha\w*Backward"', program))


def product_flops(jaxpr: Jaxpr) -> Counter[tuple[bool, str]]:
    """On each device, by whether they are Muon's and by their precision.

    Only Muon multiplies one stack of matrices by another. cuDNN's attention is not counted.
    """
    flops: Counter[tuple[bool, str]] = Counter()
    for equation in jaxpr.eqns:
        if equation.primitive is jax.lax.dot_general_p:
            arrays: list[Any] = [each.aval for each in (*equation.invars, *equation.outvars)]
            left, right, result = arrays
            (summed, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(left.shape[axis] for axis in summed)
            is_muon = left.ndim == right.ndim == result.ndim == 3
            flops[is_muon, left.dtype.name] += 2 * depth * result.size
        for inner in jaxprs_in_params(equation.params):
            for kind, count in product_flops(inner).items():
                flops[kind] += count * equation.params.get("length", 1)  # that of a scan
    return flops

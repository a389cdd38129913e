"""This process's place among several, from its options or from Slurm's variables."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from flax_transformer.errors import InputError

ADDRESS = re.compile(r"(\[[\da-fA-F:]+\]|[\w.-]+):(\d{1,5})")
# What `srun` sets for each task, and JAX reads to find the first node and this task's GPU.
SRUN = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")
# With any of these, Slurm shows a task only its own GPUs.
BOUND = {"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND"}


class Launch(NamedTuple):
    coordinator: str | None  # None leaves it to Slurm
    num_processes: int
    process_id: int
    by_slurm: bool
    gpus: list[int] | None = None  # this task's share of its node's; None leaves it to JAX


def find_launch(
    coordinator: str | None,
    num_processes: int | None,
    process_id: int | None,
    environment: Mapping[str, str],
) -> Launch | None:
    """None if this process trains alone. Options win over the environment."""
    by_slurm = all(name in environment for name in SRUN)
    if not by_slurm and (coordinator, num_processes, process_id) == (None, None, None):
        return None

    def number(given: int | None, variable: str) -> int | None:
        text = environment.get(variable, "")
        return int(text) if given is None and text.isdecimal() else given

    count = number(num_processes, "SLURM_NTASKS")
    index = number(process_id, "SLURM_PROCID")
    if count is not None and count < 1:
        raise InputError(f"--num-processes must be at least 1, not {count}")
    if count == 1 and not process_id:
        return None
    if count is None or index is None or not (coordinator or by_slurm):
        given = {"--coordinator": coordinator, "--num-processes": count, "--process-id": index}
        missing = " and ".join(name for name, value in given.items() if value is None)
        raise InputError(f"training in several processes also needs {missing or '--coordinator'}")
    if not 0 <= index < count:
        raise InputError(f"--process-id must be from 0 to {count - 1}, not {index}")
    address = ADDRESS.fullmatch(coordinator or "")
    if coordinator and not (address and 0 < int(address[2]) < 2**16):
        raise InputError(f"--coordinator must be process 0's HOST:PORT, not {coordinator!r}")
    return Launch(coordinator, count, index, by_slurm, _gpus(environment) if by_slurm else None)


def _gpus(slurm: Mapping[str, str]) -> list[int] | None:
    """The visible GPUs, shared out among the node's tasks. JAX would give each task only one."""
    visible = slurm.get("CUDA_VISIBLE_DEVICES", "").split(",")
    count = len(list(filter(None, visible)) or list(Path("/dev").glob("nvidia[0-9]*")))
    count = count or int(slurm.get("SLURM_GPUS_ON_NODE", 0))
    # "2(x3),1" means two tasks on each of three nodes, and then one.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", slurm.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    if not count:
        return None
    evenly = -(-int(slurm["SLURM_NTASKS"]) // int(slurm.get("SLURM_NNODES", 1)))
    tasks = by_node[int(slurm.get("SLURM_NODEID", 0))] if by_node else evenly
    if count < tasks or slurm.keys() & BOUND:
        return list(range(count))
    task = int(slurm["SLURM_LOCALID"])
    return list(range(task * count // tasks, (task + 1) * count // tasks))

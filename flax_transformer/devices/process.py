"""Settings of the whole process that make JAX faster. The library never changes them unasked."""

import ctypes
import os
import platform
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import jax

from flax_transformer.config import cache_folder
from flax_transformer.errors import InputError

CACHE_BYTES = 500_000_000
CALLBACK_OUT_OF_KEY = "jax_remove_custom_partitioning_ptr_from_cache_key"

_USED_BY: dict[str, int] = {}


def tune_process() -> None:
    """Tune this process as the command line tunes its own. Call it before anything uses JAX.

    It keeps compiled programs on disk, and on a CPU it makes a training step reuse its memory.
    """
    # CPU programs then run on the thread that calls them, so several searches can run at once.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        _keep_compiled_programs(cache_folder() / "compiled")
    if platform.libc_ver()[0] == "glibc" and not _expects_accelerator():
        _keep_freed_memory()


def check_not_forked() -> None:
    """JAX's threads do not survive a fork, so its first computation in the child would hang."""
    if _USED_BY.setdefault("process", os.getpid()) != os.getpid():
        raise InputError(
            "this process was forked from one that had used JAX, and would hang; start it with "
            'spawn, as in multiprocessing.get_context("spawn")'
        )


def _keep_compiled_programs(folder: Path) -> None:
    with suppress(OSError):  # the cache is optional, and JAX warns if it cannot write there
        for each in folder.parent, folder:
            each.mkdir(0o700, parents=True, exist_ok=True)  # whoever can write here can run code
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if CALLBACK_OUT_OF_KEY in jax.config.values:  # or cuDNN's programs are never found again
        jax.config.update(CALLBACK_OUT_OF_KEY, True)


def _keep_freed_memory() -> None:
    """XLA allocates each step's scratch space afresh, and glibc would map it from the system and
    hand it back every time. The page faults can take a quarter of the step."""
    trim_threshold, mmap_max = -1, -4  # from malloc.h
    for option, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0)):
        ctypes.CDLL(None).mallopt(option, value)


def _expects_accelerator() -> bool:
    """Asking JAX would start its devices, which must wait until the hosts have joined."""
    if asked := jax.config.values["jax_platforms"]:
        return not asked.startswith("cpu")
    return any(map(find_spec, ("jax_plugins", "libtpu")))

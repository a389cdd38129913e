"""How much memory a device has, and what to tell a user when it runs out."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax

from flax_transformer.errors import InputError


def memory_bytes() -> float:
    """What one device has."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_limit") or _host_memory()


def check_fits(needed: float, remedy: str) -> None:
    """Refuse at once what cannot fit. On a CPU the system would kill the process without a word."""
    if needed > (limit := memory_bytes()):
        raise InputError(
            f"out of memory: this needs {needed / 1e9:,.1f} GB and the device has "
            f"{limit / 1e9:,.1f} GB; {remedy}"
        )


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        signs = ("RESOURCE_EXHAUSTED", "Out of memory", "bad_alloc")
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
            raise InputError(f"out of memory; {remedy}") from error
        raise


@contextmanager
def spare_memory() -> Iterator[None]:
    """For work whose large arrays do not fit the gaps that other work left in glibc's heap.

    Those gaps would stay resident beside them, so they go back to the system, before and after.
    """
    _release_memory()
    yield
    _release_memory()


def _release_memory() -> None:
    gc.collect()  # only then does JAX let go of the NumPy arrays whose memory it shared
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _host_memory() -> float:
    import psutil

    memory = psutil.virtual_memory().total
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else ""
    return min(memory, int(limit)) if limit.isdecimal() else memory

"""How much memory a device has, and what to tell a user when it runs out."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
import psutil

from flax_transformer.errors import InputError


def memory_bytes() -> float:
    """What one device has. A CPU has the host's memory, unless its container allows less."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    host, container = psutil.virtual_memory().total, Path("/sys/fs/cgroup/memory.max")
    allowed = container.read_text().strip() if container.exists() else ""
    return min(host, int(allowed)) if allowed.isdecimal() else host


def check_fits(needed: float, remedy: str, limit: float | None = None) -> None:
    """Refuse at once what cannot fit. On a CPU the system would kill the process without a word."""
    limit = limit or memory_bytes()
    if needed > limit:
        raise InputError(
            f"out of memory: this needs {needed / 1e9:,.1f} GB and the device has "
            f"{limit / 1e9:,.1f} GB; {remedy}"
        )


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if isinstance(error, MemoryError) or error.error_code_string == "RESOURCE_EXHAUSTED":
            raise InputError(f"out of memory; {remedy}") from error
        raise


@contextmanager
def spare_memory() -> Iterator[None]:
    """Return freed memory to the system, before and after work that needs very large arrays.

    glibc keeps the gaps that earlier work left in its heap, and such arrays do not fit in them.
    """
    _release_memory()
    yield
    _release_memory()


def _release_memory() -> None:
    gc.collect()  # only then does JAX let go of the NumPy arrays whose memory it shared
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)

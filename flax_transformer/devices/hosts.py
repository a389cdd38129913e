"""Several processes, one run: joining them, and the messages that keep them in step.

Process 0 leads. It alone reads the clock and touches the run's folder, and the others do as it
tells them. Each collective comes after a message, so that is where a process hears that another
has failed, rather than waiting for it for ever.
"""

import json
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from flax_transformer.devices.launch import Launch
from flax_transformer.errors import InputError, LostContact, note

JOIN_SECONDS = 300
SHORT = 256  # bytes; most messages fit, and take one round


class _AnotherFailed(InputError):
    """Every process knows of this one already."""


@contextmanager
def joined(launch: Launch) -> Iterator[None]:
    """Wait for all processes. If the body then fails in one, it fails in all."""
    if not jax.distributed.is_initialized():
        note(f"process {launch.process_id} of {launch.num_processes}: waiting for the others")
        with _while_connecting():
            _initialize(launch)
            exchange()  # opens the connections while no process is busy
    # Every process must compile the very same program. GPU hosts tune its kernels together, and
    # JAX 0.12's CPU collectives hang if two copies differ even in the call stacks that they record.
    with _jax_settings(jax_enable_compilation_cache=False, jax_traceback_in_locations_limit=0):
        try:
            yield
        except (_AnotherFailed, LostContact):
            raise
        except BaseException as error:
            # If the cause is that another process died, this message fails too, and says so.
            _gather({"error": str(error) or type(error).__name__})
            raise
        exchange()


def exchange(value: Any = None) -> list[Any]:
    """Send a JSON value, and get every process's, in their order."""
    if jax.process_count() == 1:
        return [value]
    messages = _gather({"value": value})
    for process, message in enumerate(messages):
        if "error" in message:
            raise _AnotherFailed(f"process {process} stopped: {message['error']}")
    return [message["value"] for message in messages]


def _gather(message: dict[str, Any]) -> list[dict[str, Any]]:
    def all_gather(text: bytes, size: int) -> list[bytes]:
        padded = np.frombuffer(text[:size].ljust(size), np.uint8)
        try:
            return [row.tobytes() for row in multihost_utils.process_allgather(padded)]
        except (RuntimeError, ValueError) as error:
            raise LostContact(
                f"lost contact with another process ({str(error)[:100]!r}); start all of them "
                "again with --resume"
            ) from error

    text = json.dumps(message).encode()
    heads = all_gather(len(text).to_bytes(8) + text, 8 + SHORT)
    longest = max(int.from_bytes(head[:8]) for head in heads)
    texts = [head[8:] for head in heads] if longest <= SHORT else all_gather(text, longest)
    return [json.loads(each) for each in texts]


def _initialize(launch: Launch) -> None:
    is_loopback = (launch.coordinator or "").startswith(("localhost:", "127.", "[::1]:"))
    try:
        with _jax_settings(jax_enable_preemption_service=False):  # it would swallow SIGTERM
            jax.distributed.initialize(
                launch.coordinator,
                launch.num_processes,
                launch.process_id,
                launch.gpus,
                cluster_detection_method="slurm" if launch.by_slurm else "deactivate",
                coordinator_bind_address=launch.coordinator if is_loopback else None,
                initialization_timeout=JOIN_SECONDS,
            )
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"cannot join the other processes ({str(error)[:200]}); start each one afresh, with "
            "the same --num-processes, and a --coordinator whose port is free"
        ) from error


@contextmanager
def _while_connecting() -> Iterator[None]:
    """JAX waits in C++, deaf to Python's Ctrl-C, and Gloo would greet on stdout."""
    on_main_thread, stdout = threading.current_thread() is threading.main_thread(), os.dup(1)
    usual = signal.signal(signal.SIGINT, signal.SIG_DFL) if on_main_thread else None
    sys.stdout.flush()
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
        if usual is not None:
            signal.signal(signal.SIGINT, usual)


@contextmanager
def _jax_settings(**settings: Any) -> Iterator[None]:
    with ExitStack() as undo:
        for name, value in settings.items():
            undo.callback(jax.config.update, name, jax.config.values[name])
            jax.config.update(name, value)
        yield

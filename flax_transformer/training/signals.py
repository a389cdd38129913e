"""Ctrl-C and SIGTERM as requests, which the loop answers between steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOPS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def deferred_stop() -> Iterator[list[int]]:
    """Put the first signal in the list, and obey it on leaving. A second one acts at once."""
    received: list[int] = []
    on_main_thread = threading.current_thread() is threading.main_thread()
    usual = {number: signal.getsignal(number) for number in STOPS if on_main_thread}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def defer(number: int, frame: object) -> None:
        received.append(number)
        restore()

    for number in usual:
        signal.signal(number, defer)
    try:
        yield received
    finally:
        restore()
    if received == [signal.SIGINT]:
        raise KeyboardInterrupt
    if received:
        raise SystemExit(128 + received[0])

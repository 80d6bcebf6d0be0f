"""Installs signal handlers for a while."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

# What terminals and schedulers send to end a process.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
STOP_SIGNALS: list[int] = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextmanager
def handling(
    number: int, handler: Callable[[int, FrameType | None], object] | signal.Handlers
) -> Iterator[None]:
    """Handles a signal inside the block. Outside the main thread, it does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def stop_signals() -> list[int]:
    """Lists the signals to handle. It leaves out those that `nohup` or a host program has set."""
    unclaimed = (n for n in STOP_SIGNALS[2:] if signal.getsignal(n) == signal.SIG_DFL)
    return [*STOP_SIGNALS[:2], *unclaimed]

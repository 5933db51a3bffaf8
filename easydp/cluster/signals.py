"""The signals that ask a run to stop."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGQUIT)
STACK_SIGNAL = signal.SIGRTMIN + 5 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2
"""A rank answers it with its threads' stacks, from C, so also while it holds the interpreter's lock."""


def on_stop_signals(handle: Callable[[int], None]) -> None:
    for number in STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _frame: handle(number))


@contextmanager
def collected() -> Iterator[list[int]]:
    """In here those signals only add their number to the list."""
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    received: list[int] = []
    on_stop_signals(received.append)
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

"""What the benchmarks' command lines share."""

import argparse
import signal
import sys


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is below 1")
    return int(text)


def unwind_on_sigterm() -> None:
    """Unwinding, unlike the default action, stops the ranks of the run in progress."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

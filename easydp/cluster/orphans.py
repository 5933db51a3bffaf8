"""Keeps a rank from outliving the process that started it."""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1


def die_with(launcher: int) -> None:
    """Have the kernel kill this rank when the launcher ends, since one that is killed cannot do it."""
    if sys.platform != "linux":
        return
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != launcher:
        sys.exit("The launcher ended before this rank had started.")

"""What this machine can run ranks on. torch is imported late, so that a bad config is refused at once."""

import os
from math import ceil
from pathlib import Path

from easydp.errors import UsageError

CPU_RANKS = 2


def has_gpus() -> bool:
    import torch

    return torch.cuda.is_available()


def choose_ranks(nproc: int | None, dry_run: bool = False, plan_for: str | None = None) -> tuple[str, int]:
    """The device type and the number of ranks, given the user's `launch.nproc`. A dry run's need not exist."""
    import torch

    if plan_for == "cpu" or not (plan_for or has_gpus()):
        return "cpu", nproc or CPU_RANKS
    gpus = torch.cuda.device_count()
    if dry_run:
        return "cuda", nproc or gpus or 1
    if nproc is not None and nproc > gpus:
        raise UsageError(
            f"launch.nproc={nproc} is above the number of visible GPUs, {gpus}, and each rank needs its own: "
            "lower launch.nproc, or set CUDA_VISIBLE_DEVICES to the empty string to train on the CPU."
        )
    return "cuda", nproc or gpus


def native_bf16(device_type: str) -> bool:
    """Whether the hardware multiplies in bf16. Emulation does not count: it is slower than fp32."""
    if device_type == "cpu":
        return not _cpu_flags().isdisjoint({"avx512_bf16", "amx_bf16"})

    import torch

    # Reading a card's properties makes no CUDA context, which would hold GPU memory for the whole run.
    cards = range(torch.cuda.device_count())
    return torch.version.hip is not None or all(torch.cuda.get_device_capability(i)[0] >= 8 for i in cards)


def usable_cores() -> int:
    """The cores that this process may use, within its affinity mask and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # no such control group, or a quota of "max"
        return cores


def _cpu_flags() -> set[str]:
    try:
        return set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return set()

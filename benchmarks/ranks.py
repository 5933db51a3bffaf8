"""What the rank scripts share."""

import os
import re
import sys
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist


def join(device_type: str) -> torch.device:
    """Join torchrun's process group, and return this rank's device."""
    if device_type == "cpu":
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def leave() -> NoReturn:
    """End this rank without running destructors.

    DistributedDataParallel's holds the GIL while it joins gloo's threads, and deadlocks if one of them still
    has a tensor to free.
    """
    if dist.is_initialized():
        dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)


def synchronize(device: torch.device) -> None:
    """Wait until this rank's queued work is done."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def gather(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def is_first() -> bool:
    return os.environ["RANK"] == "0"


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    (kibibytes,) = re.findall(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024

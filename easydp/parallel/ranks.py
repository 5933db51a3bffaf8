"""Who this process is among the ranks, and the groups it talks through."""

import os
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    rank: int
    world_size: int
    device: torch.device
    backend: str | None = None
    host_group: dist.ProcessGroup | None = None  # for CPU tensors; None where the default group takes them

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the ranks, in place. On CUDA the stream waits for it, not the host."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def exchange(self, value: object) -> list:
        """Every rank's `value`, by rank. Blocks the host, so it is not for use in a step."""
        if self.world_size == 1:
            return [value]
        values = [None] * self.world_size
        dist.all_gather_object(values, value, group=self.host_group)
        return values


_joined: WeakKeyDictionary[dist.ProcessGroup, Ranks] = WeakKeyDictionary()


def join() -> Ranks:
    """Join the process group that exists, else make one from torchrun's environment. Alone, there is none."""
    if not dist.is_initialized():
        device = _own_device(torch.cuda.is_available())
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return Ranks(0, 1, device)
        if device.type == "cuda":
            dist.init_process_group("nccl", device_id=device)
        else:
            dist.init_process_group("gloo")
    world = dist.group.WORLD
    assert world is not None
    if world not in _joined:
        backend = str(dist.get_backend_config())
        cuda = "nccl" in backend and torch.cuda.is_available()
        name = "nccl" if cuda else "gloo" if "gloo" in backend else str(dist.get_backend())
        host_group = dist.new_group(backend="gloo") if cuda else None
        _joined[world] = Ranks(dist.get_rank(), dist.get_world_size(), _own_device(cuda), name, host_group)
    return _joined[world]


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _own_device(cuda: bool) -> torch.device:
    if not cuda:
        return torch.device("cpu")
    # A scheduler may show each rank only its own card, which is then number 0.
    if "LOCAL_RANK" in os.environ and torch.cuda.device_count() > 1:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return torch.device("cuda", torch.cuda.current_device())

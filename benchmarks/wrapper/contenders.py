"""Who runs in which section, and how each wraps a model."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import easydp
from benchmarks.job import LEARNING_RATE, WEIGHT_DECAY
from benchmarks.wrapper.workloads import Workload

Wrapped = tuple[nn.Module, Optimizer]
_ADAMW: dict[str, Any] = {"lr": LEARNING_RATE, "weight_decay": WEIGHT_DECAY, "fused": True}


@dataclass(frozen=True)
class Contender:
    name: str
    label: str
    wrap: Callable[[Workload, torch.device], Wrapped]

    @property
    def is_peer(self) -> bool:
        return not self.name.startswith("easydp")


def _adamw(params: Iterable[Tensor]) -> Optimizer:
    return torch.optim.AdamW(params, **_ADAMW)


def _adafactor(params: Iterable[Tensor]) -> Optimizer:
    return torch.optim.Adafactor(params, lr=LEARNING_RATE)


def _plain(work: Workload, device: torch.device) -> Wrapped:
    return work.model.to(device), _adamw(work.model.parameters())


def _replicated(work: Workload, device: torch.device) -> nn.Module:
    # Sending no buffers favours the peer: easydp sends them. Both keywords are newer than the oldest torch supported.
    accepted = inspect.signature(DistributedDataParallel).parameters
    options = {"forward_sync_buffers" if "forward_sync_buffers" in accepted else "broadcast_buffers": False}
    if "batched_grad_copy" in accepted:
        options["batched_grad_copy"] = True
    model = DistributedDataParallel(work.model.to(device), gradient_as_bucket_view=True, **options)
    if dist.get_backend() == "fake":
        model.register_comm_hook(None, _fake_average)
    return model


def _fake_average(_state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP reads a bucket's result from the collective's future, which the fake process group leaves empty."""
    dist.all_reduce(bucket.buffer())
    future: torch.futures.Future[Tensor] = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


def _ddp(work: Workload, device: torch.device) -> Wrapped:
    model = _replicated(work, device)
    return model, _adamw(model.parameters())


def _zero(work: Workload, device: torch.device) -> Wrapped:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = _replicated(work, device)
    # overlap_with_ddp would rule out the fused kernel, and it makes no update in the first steps.
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **_ADAMW)
    return model, optimizer


def _fsdp2(work: Workload, device: torch.device, *, reshard: bool) -> Wrapped:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for block in work.blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=reshard)
    fully_shard(work.model, mesh=mesh, reshard_after_forward=False)  # backward needs the root's weights first
    return work.model, _adamw(work.model.parameters())


def _easydp(
    work: Workload,
    _device: torch.device,
    *,
    shard: str = "none",
    in_backward: bool = False,
    optimizer: Callable[[Iterable[Tensor]], Optimizer] = _adamw,
) -> Wrapped:
    model = easydp.EasyDataParallel(work.model, shard=shard)
    return model, model.prepare_optimizer(optimizer(model.parameters()), in_backward=in_backward)


def _mode(name: str, label: str, **options: Any) -> Contender:
    return Contender(f"easydp-{name}", f"easydp, {label}", partial(_easydp, **options))


PLAIN = Contender("plain", "plain PyTorch, no wrapper", _plain)
DDP = Contender("ddp", "DistributedDataParallel", _ddp)
ZERO = Contender("zero", "DDP with ZeroRedundancyOptimizer", _zero)
FSDP2 = Contender("fsdp2", "FSDP2", partial(_fsdp2, reshard=True))
FSDP2_KEPT = Contender("fsdp2-kept", "FSDP2, reshard_after_forward=False", partial(_fsdp2, reshard=False))
DEFAULT = Contender("easydp", "easydp, default", _easydp)
IN_BACKWARD = _mode("in-backward", "in_backward", in_backward=True)
SHARDED = _mode("optimizer", "shard=optimizer", shard="optimizer")
LEAN = _mode("optimizer-in-backward", "shard=optimizer, in_backward", shard="optimizer", in_backward=True)
FULL = _mode("full", "shard=full", shard="full")
ADAFACTOR = _mode("adafactor", "shard=optimizer, Adafactor", shard="optimizer", optimizer=_adafactor)

SECTIONS = {
    "models": [DDP, ZERO, FSDP2, FSDP2_KEPT, DEFAULT, SHARDED, LEAN, FULL],
    "gradients": [IN_BACKWARD, LEAN],
    "overhead": [PLAIN, DDP, FSDP2, DEFAULT, IN_BACKWARD, SHARDED, LEAN, FULL],
    "scale": [DEFAULT, IN_BACKWARD, SHARDED, LEAN, FULL, ADAFACTOR],
}
BY_NAME = {contender.name: contender for section in SECTIONS.values() for contender in section}

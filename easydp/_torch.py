"""Every private or version-dependent corner of torch that easydp uses, so that an upgrade has one place to check."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Renamed in torch 2.13.
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def flatten(tensors: list[Tensor]) -> Tensor:
    """Concatenate tensors of any shapes, with the loop over them in C++. One contiguous tensor is not copied."""
    return torch._C._nn.flatten_dense_tensors(tensors)


def divide_each(tensors: list[Tensor], divisor: Tensor) -> None:
    torch._foreach_div_(tensors, divisor)


def norm_of_each(tensors: list[Tensor]) -> list[Tensor]:
    """Summed in fp32 at least, in one call."""
    double = any(tensor.dtype == torch.float64 for tensor in tensors)
    return list(torch._foreach_norm(tensors, 2, dtype=torch.float64 if double else torch.float32))


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: run `callback` when that pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def report_overflow(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer, found: Tensor) -> None:
    """Tell `scaler.update()` about an overflow check that it could not make itself, having no `.grad` to read."""
    scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = {found.device: found}


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    p: float,
    scale: float,
) -> Tensor:
    """FlashAttention over concatenated rows, (tokens, heads, size). The public `varlen_attn` has no dropout."""
    return torch.ops.aten._flash_attention_forward(q, k, v, *offsets, *longest, p, False, False, scale=scale)[0]


def efficient_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    p: float,
    scale: float,
) -> Tensor:
    """As `flash_attention`, by the memory-efficient kernel, which also takes fp32 and older cards."""
    for_backward = q.requires_grad or k.requires_grad or v.requires_grad
    return torch.ops.aten._efficient_attention_forward(
        q[None], k[None], v[None], None, *offsets, *longest, p, 0, for_backward, scale=scale
    )[0].squeeze(0)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` through oneDNN. It has no derivative."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def hook_tables(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """An optimizer's step and state-dict hooks, by attribute name."""
    return {name: table for name, table in vars(optimizer).items() if name.startswith("_optimizer_")}

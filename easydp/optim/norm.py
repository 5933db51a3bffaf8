"""Squared gradient norms. On a CPU one fp32 norm over millions of elements is off by 1e-4 or more, by an
amount that depends on how the gradient was cut, so large tensors are summed in blocks."""

import torch
from torch import Tensor

_BLOCK = 4096


def sum_of_squares(flat: Tensor) -> Tensor:
    edge = len(flat) - len(flat) % _BLOCK
    dtype = torch.promote_types(flat.dtype, torch.float32)
    blocks = torch.linalg.vector_norm(flat[:edge].view(-1, _BLOCK), dim=1, dtype=dtype)
    return torch.cat([blocks, flat[edge:].abs()]).square().sum(dtype=torch.float32)


def total_norm(grads: list[Tensor]) -> Tensor:
    """A GPU sums in a tree, so there one call serves all."""
    if grads and grads[0].is_cpu:
        grads = [sum_of_squares(g.flatten()).sqrt() if g.numel() > _BLOCK else g for g in grads]
    return torch.nn.utils.get_total_norm(grads)

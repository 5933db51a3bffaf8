"""Sparse gradients. Their sizes differ by rank and step, so they travel alone, after backward."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from easydp.parallel import collectives
from easydp.parallel.ranks import Ranks


def sparse_tables(module: nn.Module) -> set[Tensor]:
    """The parameters that are known beforehand to get sparse gradients."""
    return {m.weight for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}


def take_average(ranks: Ranks, param: Tensor, dense: bool) -> Tensor:
    """Remove `param.grad` and return its average, which is sparse by rows unless `dense`."""
    grad, param.grad = param.grad, None
    if ranks.world_size == 1 and grad is not None:
        return grad
    if dense:
        return ranks.sum(torch.zeros_like(param) if grad is None else grad.to_dense()).div_(ranks.world_size)

    own = None if grad is None else grad.coalesce()
    sizes = torch.zeros(ranks.world_size + 1, dtype=torch.int64, device="cpu")
    if own is not None:
        sizes[ranks.rank], sizes[-1] = len(own.values()), own.sparse_dim()
    *counts, dims = collectives.largest(ranks, sizes).wait().tolist()
    indices = torch.zeros(max(counts), dims, dtype=torch.int64, device=param.device)
    values = param.new_zeros(max(counts), *param.shape[dims:])
    if own is not None:
        indices[: counts[ranks.rank]], values[: counts[ranks.rank]] = own.indices().T, own.values()
    indices, values = _concatenated(indices, counts), _concatenated(values, counts)
    return torch.sparse_coo_tensor(indices.T, values / ranks.world_size, param.shape, check_invariants=False).coalesce()


def _concatenated(padded: Tensor, counts: list[int]) -> Tensor:
    by_rank = [torch.empty_like(padded) for _ in counts]
    dist.all_gather(by_rank, padded)
    return torch.cat([theirs[:count] for theirs, count in zip(by_rank, counts, strict=True)])

"""Attention within each of several rows that lie end to end.

Every kernel takes queries, keys and values as (tokens, heads, size). There may be fewer queries than keys.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from easydp import _torch
from easydp.data.masking import rows_and_columns
from easydp.nested import to_device
from easydp.wording import first_line


@dataclass(frozen=True)
class Rows:
    """Where the rows lie. The collator makes all of it, so nothing is read back from the device."""

    lengths: NDArray[np.int64]
    longest: int
    offsets: Tensor
    # For `pad_inside` only: the token in each cell of a (rows, longest) grid, the real cells, each token's cell.
    grid: tuple[Tensor, Tensor, Tensor] | None

    @classmethod
    def of(cls, lengths: NDArray[np.int64], kernel: "Kernel") -> "Rows":
        longest = int(lengths.max())
        offsets = np.append(0, np.cumsum(lengths))
        grid = None
        if kernel is pad_inside:
            row, column = rows_and_columns(lengths)
            real = np.arange(longest) < lengths[:, None]
            tokens = (offsets[:-1, None] + np.arange(longest)) * real
            grid = torch.from_numpy(tokens), torch.from_numpy(real), torch.from_numpy(row * longest + column)
        return cls(lengths, longest, torch.from_numpy(offsets.astype(np.int32)), grid)


Kernel = Callable[[Tensor, Tensor, Tensor, Rows, Rows, float, float], Tensor]
"""(queries, keys, values, query rows, key rows, dropout probability, scale) -> one output per query."""


def row_by_row(
    q: Tensor, k: Tensor, v: Tensor, q_rows: Rows, k_rows: Rows, p: float, scale: float,
    dropout: Callable[[Tensor, float], Tensor] = F.dropout,
) -> Tensor:  # fmt: skip
    """A loop over the rows. On a CPU a call costs little beside a row's arithmetic."""
    k_lengths = k_rows.lengths.tolist()
    rows = zip((q * scale).split(q_rows.lengths.tolist()), k.split(k_lengths), v.split(k_lengths), strict=True)
    outputs = []
    for query, key, value in rows:
        weights = torch.bmm(query.transpose(0, 1), key.permute(1, 2, 0)).softmax(-1)
        outputs.append(torch.bmm(dropout(weights, p) if p else weights, value.transpose(0, 1)).transpose(0, 1))
    return torch.cat(outputs)


def pad_inside(q: Tensor, k: Tensor, v: Tensor, q_rows: Rows, k_rows: Rows, p: float, scale: float) -> Tensor:
    """Pads for the attention product alone, with a mask of (rows, longest). It runs and compiles anywhere."""
    assert q_rows.grid is not None and k_rows.grid is not None
    (q_tokens, _, q_cells), (k_tokens, k_real, _) = q_rows.grid, k_rows.grid

    def padded(x: Tensor, tokens: Tensor) -> Tensor:
        return x.index_select(0, tokens.flatten()).unflatten(0, tokens.shape).transpose(1, 2)

    output = F.scaled_dot_product_attention(
        padded(q, q_tokens), padded(k, k_tokens), padded(v, k_tokens), k_real[:, None, None], p, scale=scale
    )
    return output.transpose(1, 2).flatten(0, 1).index_select(0, q_cells)


def _variable_length(
    op: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_rows: Rows,
    k_rows: Rows,
    p: float,
    scale: float,
) -> Tensor:
    return op(q, k, v, (q_rows.offsets, k_rows.offsets), (q_rows.longest, k_rows.longest), p, scale)


flash: Kernel = partial(_variable_length, _torch.flash_attention)
efficient: Kernel = partial(_variable_length, _torch.efficient_attention)


def choose_gpu_kernel(
    device: torch.device, dtype: torch.dtype, heads: int, size: int, dropout: bool = True, compiled: bool = False
) -> tuple[Kernel, str]:
    """The fastest kernel that is right on this card for this shape, and its name for the summary."""
    candidates = {}
    if dtype != torch.float32:
        candidates["FlashAttention"] = flash
    if not compiled:  # torch cannot trace this kernel's backward: its shape rule lacks an argument
        candidates["memory-efficient attention"] = efficient
    refused = ""
    for name, kernel in candidates.items():
        try:
            check_kernel(kernel, device, dtype, heads, size, dropout)
        except Exception as error:  # an unsupported card, size or torch build
            refused += f"; {name} was refused: {first_line(error)}"
        else:
            return kernel, name + refused
    return pad_inside, "padded inside attention only" + refused


def check_kernel(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, heads: int, size: int, dropout: bool = True
) -> None:
    """Raise unless `kernel` gives the values and gradients of the loop over rows, and any `dropout` is sound."""
    tolerance = 1e-3 if dtype == torch.float32 else 3e-2
    generator = torch.Generator().manual_seed(0)
    k_lengths = np.array([3, 141, 1, 70])

    def random(tokens: int) -> Tensor:
        return torch.randn(tokens, heads, size, generator=generator).to(device, dtype).requires_grad_()

    def require(found: Tensor, expected: Tensor, what: str) -> None:
        if not (found.float() - expected).norm() <= tolerance * expected.norm():
            raise ArithmeticError(f"its {what} differ from plain attention's")

    for q_lengths in (k_lengths, np.array([1, 21, 1, 10])):
        q_rows, k_rows = (to_device(Rows.of(lengths, kernel), device) for lengths in (q_lengths, k_lengths))
        q, k, v, seed = (random(int(lengths.sum())) for lengths in (q_lengths, k_lengths, k_lengths, q_lengths))
        found = kernel(q, k, v, q_rows, k_rows, 0.0, size**-0.5)
        expected = row_by_row(q.float(), k.float(), v.float(), q_rows, k_rows, 0.0, size**-0.5)
        require(found, expected, "values")
        gradients = (torch.autograd.grad(output, (q, k, v), seed.to(output)) for output in (found, expected))
        for ours, theirs in zip(*gradients, strict=True):
            require(ours, theirs.float(), "gradients")
        if not dropout:
            continue

        # The output is linear in v, so <output, output> = <v, dv> only if backward drops what forward dropped.
        dropped = kernel(q, k, v, q_rows, k_rows, 0.5, size**-0.5)
        (dv,) = torch.autograd.grad(dropped, v, dropped.detach())
        require((v.float() * dv).sum(), dropped.float().square().sum(), "gradients under dropout")
        if torch.allclose(dropped, found):
            raise ArithmeticError("it ignores dropout")

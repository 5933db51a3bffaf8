"""A copy on the host of what a rank writes, so that training can go on meanwhile."""

import mmap
from contextlib import suppress
from itertools import accumulate

import torch
from torch import Tensor

from easydp.checkpoint.files import Piece

_ALIGN = 64  # bytes


class Staging:
    """Its memory is kept for the next save, since faulting pages in, or pinning them, takes longer than the copy."""

    def __init__(self) -> None:
        self._copies: dict[str, Tensor] = {}

    def reserve(self, pieces: dict[str, Piece]) -> None:
        """Have the memory ready. It reads nothing of `pieces` but their sizes."""
        wanted = {key: piece.data for key, piece in pieces.items()}
        fitting = {key: c for key, c in self._copies.items() if key in wanted and _form(c) == _form(wanted[key])}
        # A mapping lasts as long as any of its tensors, so one that is much unused is given up.
        self._copies = fitting if _size(fitting) > 0.9 * _size(self._copies) else {}
        del fitting
        missing = {key: tensor for key, tensor in wanted.items() if key not in self._copies}
        self._copies |= _mapped({key: tensor for key, tensor in missing.items() if not tensor.is_cuda})
        for key, tensor in missing.items():
            if tensor.is_cuda:
                with torch.cuda.device(tensor.device):  # a new thread would otherwise open a context on card 0
                    self._copies[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)

    def copy(self, pieces: dict[str, Piece]) -> None:
        """Point `pieces` at copies. A GPU's are only queued on its stream, so the host does not wait."""
        self.reserve(pieces)
        for key, piece in pieces.items():
            piece.data = self._copies[key].copy_(piece.data, non_blocking=piece.data.is_cuda)


def _form(tensor: Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype


def _size(tensors: dict[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _mapped(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """One mapping, in huge pages where the system has them."""
    starts = [0, *accumulate(tensor.nbytes + -tensor.nbytes % _ALIGN for tensor in tensors.values())]
    memory = mmap.mmap(-1, starts[-1] + _ALIGN, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    flat = torch.frombuffer(memory, dtype=torch.uint8)
    flat[:: mmap.PAGESIZE] = 0  # faults each page in
    return {
        key: flat[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for (key, tensor), start in zip(tensors.items(), starts, strict=False)
    }

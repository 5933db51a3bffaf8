"""Keeps a step that is not finite out of the model's buffers, as the optimizer keeps it out of the weights."""

import torch
from torch import Tensor, nn

from easydp import _torch


class StatisticsGuard:
    """One NaN batch would stay in a norm's running statistics for good. This reads nothing from the device."""

    def __init__(self, module: nn.Module) -> None:
        # Torch's norms update these in place, so they are looked up once.
        self._buffers = [b for name, b in module.named_buffers() if name.endswith(("running_mean", "running_var"))]
        self._buffers = [buffer for buffer in self._buffers if buffer.dim() == 1]
        self._sizes = [len(buffer) for buffer in self._buffers]
        self._sound = torch.cat(self._buffers) if self._buffers else None

    @torch.no_grad()
    def after_step(self, grad_norm: Tensor) -> None:
        if self._sound is not None:
            self._sound = torch.where(grad_norm.isfinite(), torch.cat(self._buffers), self._sound)
            _torch.copy_each(self._buffers, list(self._sound.split_with_sizes(self._sizes)))

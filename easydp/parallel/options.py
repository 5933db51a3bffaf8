"""The wrapper's settings, which every rank must share."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from easydp.errors import UsageError, suggest

_SHARD_MODES = ("none", "optimizer", "full")
_REDUCE_DTYPES = (None, torch.float32, torch.bfloat16)


@dataclass(frozen=True)
class Options:
    shard: str = "none"
    reduce_dtype: torch.dtype | None = None
    shard_size: int | str | None = None
    broadcast_buffers: bool = True

    def check(self, blocks: object) -> None:
        shard = self.shard
        if shard not in _SHARD_MODES:
            raise UsageError(f"shard={shard!r} is not one of {_SHARD_MODES}.{suggest(str(shard), _SHARD_MODES)}")
        if self.reduce_dtype not in _REDUCE_DTYPES:
            why = " A sum overflows float16." * (self.reduce_dtype == torch.float16)
            raise UsageError(f"reduce_dtype={self.reduce_dtype!r} is not one of {_REDUCE_DTYPES}.{why}")
        if shard != "full" and (self.shard_size is not None or blocks is not None):
            raise UsageError(
                f'shard_size and blocks say how to split the weights, which needs shard="full", not {shard!r}.'
            )
        if blocks is not None and (isinstance(blocks, str) or not isinstance(blocks, Iterable)):
            raise UsageError("blocks= takes a list of modules, or of their classes.")

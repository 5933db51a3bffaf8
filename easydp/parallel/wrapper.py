"""The module wrapper that users see."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

import torch
from torch import nn

from easydp.errors import UsageError, suggest
from easydp.optim.hooked import HookedOptimizer
from easydp.parallel import collectives
from easydp.parallel.ranks import Ranks, join
from easydp.parallel.reducer import Reducer

_SHARD_MODES = ("none", "optimizer")


class EasyDataParallel(nn.Module):
    """Trains `module` on every rank's data: ranks start from rank 0's weights and average their gradients.

    With `shard="none"` a plain optimizer works, and `.grad` holds the average when `backward()` returns.
    With `shard="optimizer"` each rank keeps and updates only its share of the gradients and optimizer
    state, which needs `prepare_optimizer`.
    """

    def __init__(self, module: nn.Module, *, shard: str = "none") -> None:
        super().__init__()
        if shard not in _SHARD_MODES:
            raise UsageError(f"shard={shard!r} is not one of {_SHARD_MODES}.{suggest(shard, _SHARD_MODES)}")
        self.ranks = join()
        self.shard = shard
        self.module = module.to(self.ranks.device)
        _check_same_model(self.ranks, module)
        collectives.copy_from_first(self.ranks, list(module.parameters()))
        self.sync_buffers()
        self._reducer = Reducer(self.ranks, module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._reducer.before_pass()
        return self.module(*args, **kwargs)

    def prepare_optimizer(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        in_backward: bool = False,
        clip_norm: float | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> HookedOptimizer:
        """Return the optimizer to use in place of `optimizer`.

        With sharding or `in_backward`, **`.grad` is freed during backward**, so your own `clip_grad_norm_`
        would see nothing. Pass `clip_norm`, read `optimizer.grad_norm`, and for fp16 pass your `scaler`.

        `in_backward` updates each bucket as soon as it is reduced. With `clip_norm` or a scaler that has to
        wait for the last gradient, so the update happens in `step()`.
        """
        sharded = self.shard == "optimizer" and self.ranks.world_size > 1
        return HookedOptimizer(optimizer, self._reducer, sharded, in_backward, clip_norm, scaler)

    @contextmanager
    def no_sync(self, enabled: bool = True) -> Iterator[None]:
        """A `backward()` in here only accumulates into `.grad`; the next one outside reduces the total."""
        before = self._reducer.syncing
        self._reducer.syncing = before and not enabled
        try:
            yield
        finally:
            self._reducer.syncing = before

    def sync_gradients(self) -> None:
        """Stand in for the `backward()` that the other ranks run, on a rank that has no batch for this step."""
        self._reducer.before_pass()
        self._reducer.finish()

    def sync_buffers(self) -> None:
        """Give every rank rank 0's buffers, such as BatchNorm's statistics. Call it before evaluating."""
        collectives.copy_from_first(self.ranks, list(self.module.buffers()))

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The wrapped model's, with its own keys."""
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if assign:
            raise UsageError("assign=True would replace the parameters that are hooked: load before wrapping.")
        return self.module.load_state_dict(state_dict, strict)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
            return getattr(self.module, name)


def _check_same_model(ranks: Ranks, module: nn.Module) -> None:
    """Different models would otherwise hang, or crash inside a collective."""
    own = [
        f"{name} {tuple(t.shape)} {t.dtype}" + ("" if t.requires_grad else " (not trained)")
        for name, t in (*module.named_parameters(), *module.named_buffers())
    ]
    first, *others = ranks.exchange(own)
    for rank, theirs in enumerate(others, start=1):
        for expected, found in zip_longest(first, theirs, fillvalue="nothing more"):
            if expected != found:
                raise UsageError(f"The ranks' models differ: rank 0 has {expected}, rank {rank} has {found}.")

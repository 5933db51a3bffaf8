"""The optimizer that `EasyDataParallel.prepare_optimizer` returns.

                              during backward                    in step()
neither sharded nor hooked    .grad becomes the average          norm, update
clipping, scaler or sharding  keep this rank's share             norm, update, gather
in_backward alone             update by each share, and drop it  norm, gather
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from easydp import _torch
from easydp.errors import UsageError
from easydp.optim import state as whole_state
from easydp.optim.engine import Engine
from easydp.optim.norm import total_norm
from easydp.parallel import buckets
from easydp.parallel.buckets import Bucket
from easydp.parallel.reducer import Reducer

Shares = dict[Bucket, tuple[Tensor, Sequence[bool]]]  # each with which of the bucket's parameters were used


class HookedOptimizer(Optimizer):
    """Applies `optimizer` to gradients as the reducer delivers them. A non-finite one never reaches a weight."""

    _step_supports_amp_scaling = True  # GradScaler.step then leaves unscaling and skipping to this class

    def __init__(
        self,
        optimizer: Optimizer,
        reducer: Reducer,
        sharded: bool,
        in_backward: bool,
        clip_norm: float | None,
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        if clip_norm is not None and not clip_norm > 0:
            raise UsageError(f"clip_norm={clip_norm} must be above 0; None turns clipping off.")
        if reducer.has_consumer:
            raise UsageError("This model's gradients already go to a prepared optimizer: use one, with groups.")
        self._engine = Engine(optimizer)
        self._group_of: dict[Tensor, int] = {}
        super().__init__(optimizer.param_groups, optimizer.defaults)
        vars(self).update({name: table.copy() for name, table in _torch.hook_tables(optimizer).items()})
        self._reducer, self._sharded, self._clip_norm = reducer, sharded, clip_norm
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.updates_at_once = in_backward and clip_norm is None and self._scaler is None
        self.grad_norm: Tensor | None = None
        """After `step()`, the norm of the averaged gradient before clipping, on the device."""

        self._one = torch.ones((), device=reducer.ranks.device)
        self._ranks_summed = self._one * reducer.ranks.world_size
        self._shares: Shares = {}  # waiting for step()
        self._norms: dict[Bucket, Tensor] = {}  # of the shares that were used at once
        self.state = optimizer.state
        if sharded or in_backward:
            self._take_gradients(optimizer)

    def _take_gradients(self, original: Optimizer) -> None:
        if not self._group_of.keys() <= set(self._reducer.module.parameters()):
            raise UsageError("The optimizer holds parameters that are not the wrapped model's: move them into it.")
        sharding = buckets.cut if self._engine.elementwise else buckets.owned
        self._reducer.hand_over(self._on_share, sharding if self._sharded else buckets.replicated)
        whole_state.keep_own(self.state, self._reducer.buckets)
        original.register_step_pre_hook(_refuse_step)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._group_of.update(dict.fromkeys(param_group["params"], len(self.param_groups) - 1))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        if self._reducer.unsynced:
            raise RuntimeError("step() came after a backward() under no_sync(): run the last one outside it.")
        if self._scaler is None and getattr(self, "found_inf", None) is not None:
            raise RuntimeError("A GradScaler is stepping this optimizer: pass it as prepare_optimizer(scaler=...).")
        if self._reducer.has_consumer:
            self._step_by_shares()
        else:
            grads = [p.grad for p in self._group_of if p.grad is not None]
            norm = total_norm(grads).to(self._one.device)
            self._engine.update(self.param_groups, self.state, *self._judge(norm, self._one))
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._shares.clear()
        self._reducer.unsynced = False
        super().zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """The plain optimizer's, with whole tensors. When sharded, every rank must call it."""
        own = self.state
        if self._sharded:
            self.state = whole_state.collect(own, self._reducer.buckets)
        try:
            return super().state_dict()
        finally:
            self.state = own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self._engine.fused:
            for p, state in self.state.items():
                if "step" in state:
                    state["step"] = state["step"].to(p.device, torch.float32)
        whole_state.keep_own(self.state, self._reducer.buckets)

    @torch.no_grad()
    def _on_share(self, bucket: Bucket, share: Tensor, used: Sequence[bool]) -> None:
        if not self.updates_at_once:
            if bucket in self._shares:
                earlier, used_earlier = self._shares[bucket]
                share, used = share.add_(earlier), [a or b for a, b in zip(used, used_earlier, strict=True)]
            self._shares[bucket] = share, used
            return
        if bucket in self._norms:
            raise RuntimeError(
                "A second backward() before step() would update the weights twice, as in_backward is on: "
                "run all but the last under model.no_sync()."
            )
        self._norms[bucket] = norm = total_norm([share])
        self._update({bucket: (share, used)}, self._ranks_summed, _not_finite(norm))

    def _step_by_shares(self) -> None:
        # The norm of the buckets' norms is that of their shares.
        parts = [*self._norms.values(), *(share for share, _ in self._shares.values())]
        if not parts:
            return
        norm = total_norm(parts)
        if self._sharded:
            norm = self._reducer.ranks.sum(norm.square()).sqrt()
        self._update(self._shares, *self._judge(norm, self._ranks_summed))
        self._shares.clear()
        self._norms.clear()
        for gather in filter(None, [bucket.gather() for bucket in self._reducer.buckets]):
            gather.wait()

    def _judge(self, norm: Tensor, ranks_summed: Tensor) -> tuple[Tensor, Tensor]:
        """From the norm of the raw gradients: what to divide them by, and whether to skip the update."""
        divisor = self._scaler.scale(ranks_summed) if self._scaler else ranks_summed
        self.grad_norm = norm / divisor
        if self._clip_norm is not None:
            divisor = divisor * ((self.grad_norm + 1e-6) / self._clip_norm).clamp(min=1)
        skip = _not_finite(norm)
        if self._scaler:
            _torch.report_overflow(self._scaler, self, skip)
        return divisor, skip

    def _update(self, shares: Shares, divisor: Tensor, skip: Tensor) -> None:
        """One call of the optimizer, however many buckets: a GPU would wait for the host through many."""
        members: dict[int, list[Tensor]] = {}
        for bucket, (share, used) in shares.items():
            for position, target, grad in zip(bucket.positions, bucket.targets, bucket.split(share), strict=True):
                index = self._group_of.get(bucket.params[position])
                if used[position] and index is not None:
                    target.grad = grad
                    members.setdefault(index, []).append(target)
        if members:
            self._engine.update_part(self.param_groups, members, self.state, divisor, skip)
        for bucket in shares:
            for target in bucket.targets:
                target.grad = None
            # If backward still needs one of these weights, autograd now says so instead of using the new value.
            torch.autograd.graph.increment_version(bucket.params)


def _not_finite(scalar: Tensor) -> Tensor:
    return scalar.isfinite().logical_not().float()


def _refuse_step(*_: object) -> None:
    raise RuntimeError("This optimizer no longer gets gradients: step the one that prepare_optimizer returned.")

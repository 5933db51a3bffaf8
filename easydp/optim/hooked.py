"""The optimizer that `EasyDataParallel.prepare_optimizer` returns.

                              during backward                    in step()
neither sharded nor hooked    .grad becomes the average          norm, update
clipping, scaler or sharding  keep this rank's share             norm, update, gather
in_backward alone             update by each share, and drop it  norm, gather

Sparse gradients always take the first way.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from easydp import _torch
from easydp.errors import UsageError
from easydp.optim import state as whole_state
from easydp.optim.combined import Combined, parts_of
from easydp.optim.engine import Engine, Group
from easydp.optim.norm import total_norm
from easydp.parallel import additions, graph, rows
from easydp.parallel.buckets import Bucket
from easydp.parallel.claims import Claim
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
        self._original, self._reducer, self._sharded, self._clip_norm = optimizer, reducer, sharded, clip_norm
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.updates_at_once = in_backward and clip_norm is None and self._scaler is None
        self.grad_norm: Tensor | None = None
        """After `step()`, the norm of the averaged gradient before clipping, on the device."""

        self._engines = [Engine(part) for part in parts_of(optimizer)]
        self._hooked = sharded or in_backward
        self._claims = {e: Claim(self, sharded, e.elementwise, self.updates_at_once) for e in self._engines}
        self._group_of: dict[Tensor, int] = {}  # of the claimed parameters
        self._loose: dict[Tensor, int] = {}  # of those whose gradient is in `.grad`
        self._one = torch.ones((), device=reducer.ranks.device)
        self._ranks_summed = self._one * reducer.ranks.world_size
        self._shares: Shares = {}  # waiting for step()
        self._norms: dict[Bucket, Tensor] = {}  # of the shares that were used at once
        self._settings_used: list[Group] = []  # by those updates
        self._own_state: set[Bucket] = set()  # those whose state has been cut to this rank's part
        self._passes = reducer.passes
        self._removed = False

        self._check_free([p for group in optimizer.param_groups for p in group["params"]])
        super().__init__(optimizer.param_groups, optimizer.defaults)
        vars(self).update({name: table.copy() for name, table in _torch.hook_tables(optimizer).items()})
        # Shared, so that a scheduler made for either optimizer drives both.
        self.state, optimizer.param_groups = optimizer.state, self.param_groups
        for values in self.state.values():
            values.update({key: rows.gathered(v, "cpu") for key, v in values.items() if isinstance(v, Tensor)})
        self._fit_state()
        self._refusals = [each.register_step_pre_hook(_refuse_step) for each in {optimizer, *parts_of(optimizer)}]
        if not self._hooked:
            self._allow_original()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        combined = isinstance(self._original, Combined)
        super().add_param_group(self._original.with_defaults(param_group) if combined else param_group)  # type: ignore[attr-defined]
        index, engine = len(self.param_groups) - 1, self._engine_of(param_group)
        try:
            self._check_free(param_group["params"])
        except UsageError:
            self.param_groups.pop()
            raise
        params = [p for p in param_group["params"] if graph.can_train(p)]
        claimed = [p for p in params if self._hooked and not self._reducer.stays_in_grad(p, engine.needs_sparse)]
        self._group_of.update(dict.fromkeys(claimed, index))
        self._loose.update({p: index for p in param_group["params"] if p not in self._group_of})
        if claimed:
            self._reducer.claim(claimed, self._claims[engine])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._check_step()
        self._reducer.before_step(had_pass=self._passes != self._reducer.passes)
        self._passes = self._reducer.passes
        _torch.mark_stepped(self._original)

        grads = [p.grad for p in self._loose if p.grad is not None]
        share_scale = self._scaler.scale(self._ranks_summed) if self._scaler else self._ranks_summed
        grad_scale = self._grad_scale()
        norms = [total_norm(grads) if grad_scale is None else total_norm(grads) / grad_scale] if grads else []
        if self._shares or self._norms:
            norms.append(self._norm_of_shares() / share_scale)
        self.grad_norm = norm = torch.hypot(*norms) if len(norms) == 2 else sum(norms, self._one * 0)
        skip = _not_finite(norm)
        if self._scaler:
            _torch.report_overflow(self._scaler, self, skip)
        if self._clip_norm is not None:
            excess = ((norm + 1e-6) / self._clip_norm).clamp(min=1)
            share_scale, grad_scale = share_scale * excess, excess if grad_scale is None else grad_scale * excess

        if grads:
            self._update_loose(grad_scale, skip, any(grad.is_sparse for grad in grads))
        self._finish_shares(share_scale, skip)
        self._check_settings()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.discard()
        self._reducer.unsynced = False
        super().zero_grad(set_to_none)

    def remove_hooks(self) -> Optimizer:
        """Leave gradients in `.grad` again, and return the original optimizer with its whole state.

        When sharded, every rank must call it.
        """
        if not self._removed:
            state = self.state_dict()
            self._reducer.claim(self._group_of, None)
            self._allow_original()
            self._original.load_state_dict(state)
            for p, values in self._original.state.items():
                values.update({key: rows.sharded_like(value, p) for key, value in values.items()})
            self._removed = True
        return self._original

    def state_dict(self) -> dict[str, Any]:
        """The plain optimizer's, with whole tensors. When sharded, every rank must call it."""
        own = self.state
        if self._sharded:
            self.state = whole_state.collect(own, self._reducer.ordered(self._own_state))
        try:
            return super().state_dict()
        finally:
            self.state = own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups, state = self.param_groups, self.state
        waiting: dict[Tensor, Any] = {}

        def keep_off_the_device(_: Optimizer, loaded: dict[str, Any]) -> dict[str, Any]:
            keys = (key for group in loaded["param_groups"] for key in group["params"])
            params = dict(zip(keys, (p for group in groups for p in group["params"]), strict=False))
            sharded = {key for key, p in params.items() if self._sharded and p in self._group_of}
            waiting.update({params[key]: dict(value) for key, value in loaded["state"].items() if key in sharded})
            return {**loaded, "state": {key: v for key, v in loaded["state"].items() if key not in sharded}}

        with self.register_load_state_dict_pre_hook(keep_off_the_device):
            super().load_state_dict(state_dict)
        # The original optimizer, and any scheduler of it, holds these very objects.
        for group, loaded in zip(groups, self.param_groups, strict=True):
            group.update(loaded)
        state.clear()
        state.update({**self.state, **waiting})
        self.param_groups, self.state = groups, state
        self._own_state.clear()
        self._fit_state()

    @torch.no_grad()
    def take(self, bucket: Bucket, share: Tensor, used: Sequence[bool]) -> None:
        if self.updates_at_once and (bucket in self._norms or bucket in self._shares):
            raise RuntimeError(
                "A second backward() before step() would update the weights twice, as in_backward is on: "
                "run all but the last under model.no_sync(). To drop a step's gradients, turn in_backward off."
            )
        if self.updates_at_once and not bucket.travels:
            if not self._norms:
                self._settings_used = [dict(group) for group in self.param_groups]
            self._norms[bucket] = norm = total_norm([share])
            skip, engine = _not_finite(norm), self._engine_for(bucket)
            if not engine.fused and not engine.reads_flag(in_hook=True):
                share.masked_fill_(skip.bool(), 0)
            self._update({bucket: (share, used)}, self._ranks_summed, skip, in_hook=True)
            return
        if bucket in self._shares:
            earlier, used_earlier = self._shares[bucket]
            share, used = share.add_(earlier), [a or b for a, b in zip(used, used_earlier, strict=True)]
        self._shares[bucket] = share, used

    def discard(self) -> None:
        self._shares.clear()

    def _engine_of(self, group: Group) -> Engine:
        return self._engines[group["part"] if len(self._engines) > 1 else 0]

    def _engine_for(self, bucket: Bucket) -> Engine:
        return self._engine_of(self.param_groups[self._group_of[bucket.params[0]]])

    def _check_free(self, params: list[Tensor]) -> None:
        additions.adopt(self._reducer)
        if self._hooked and not {p for p in params if graph.can_train(p)} <= self._reducer.known():
            raise UsageError("The optimizer holds parameters that are not the wrapped model's: move them into it.")
        if self._reducer.plan.is_claimed(params):
            raise UsageError(
                "These parameters' gradients already go to a prepared optimizer: call its remove_hooks() first."
            )
        if not self._hooked:
            self._reducer.claim([p for p in params if p in self._reducer.plan.claims], None)

    def _check_step(self) -> None:
        if self._removed or (self._hooked and not self._reducer.close.alive):
            raise RuntimeError("This optimizer's hooks were removed: step the one that remove_hooks() returns.")
        if self._reducer.unsynced:
            raise RuntimeError("step() came after a backward() under no_sync(): run the last one outside it.")
        if self._hooked and self._scaler is None and hasattr(self, "found_inf"):
            raise RuntimeError("A GradScaler is stepping this optimizer: pass it as prepare_optimizer(scaler=...).")

    def _check_settings(self) -> None:
        used, self._settings_used = self._settings_used, []
        for then, now in zip(used, self.param_groups, strict=False):
            for key, value in then.items():
                if isinstance(value, float | tuple) and value is not now[key] and value != now[key]:
                    raise RuntimeError(
                        f"{key} changed from {value} to {now[key]} between backward() and step(), but in_backward had "
                        "updated the weights by then: change it before backward(), or after step()."
                    )

    def _allow_original(self) -> None:
        for refusal in self._refusals:
            refusal.remove()

    def _fit_state(self) -> None:
        """Sharded state is fitted as it is cut."""
        for group in self.param_groups:
            if self._engine_of(group).fused:
                whole = [p for p in group["params"] if not self._sharded or p in self._loose]
                whole_state.fit_for_fusing(self.state, whole)

    def _grad_scale(self) -> Tensor | None:
        """What `.grad` is multiplied by. A scaler that is stepping says so itself, as it knows of `unscale_`."""
        if hasattr(self, "found_inf"):
            return getattr(self, "grad_scale", None)
        return self._scaler.scale(self._one) if self._scaler else None

    def _norm_of_shares(self) -> Tensor:
        # The norm of the buckets' norms is that of their shares.
        by_copies = defaultdict(list)
        for bucket, part in (*self._norms.items(), *((b, share) for b, (share, _) in self._shares.items())):
            by_copies[bucket.copies].append(part)
        if not self._sharded:
            return total_norm(by_copies[1])
        squares = sum((total_norm(parts).square() / copies for copies, parts in by_copies.items()), self._one * 0)
        return self._reducer.ranks.sum(squares).sqrt()

    def _update_loose(self, divisor: Tensor | None, skip: Tensor, sparse: bool) -> None:
        for engine in self._engines:
            groups = [group for group in self.param_groups if self._engine_of(group) is engine]
            if self._hooked:
                groups = [{**group, "params": [p for p in group["params"] if p in self._loose]} for group in groups]
            if any(group["params"] for group in groups):
                engine.update(groups, self.state, divisor, skip, sparse)

    def _finish_shares(self, divisor: Tensor, skip: Tensor) -> None:
        updated = self._reducer.ordered(self._shares.keys() | self._norms.keys())
        self._norms.clear()
        shares, self._shares = self._shares, {}
        travelling = [bucket for bucket in updated if bucket.travels]
        self._update({b: shares.pop(b) for b in updated if b in shares and not b.travels}, divisor, skip)
        # Neighbours have different owners, so in each round all ranks work, and none holds more than one block whole.
        size = self._reducer.ranks.world_size // travelling[0].copies if travelling else 1
        for round_ in (travelling[i : i + size] for i in range(0, len(travelling), size)):
            self._update({b: (b.fetch(shares[b][0]), shares.pop(b)[1]) for b in round_}, divisor, skip)
            for bucket in round_:
                bucket.put_back()
        for gather in filter(None, [bucket.gather() for bucket in updated]):
            gather.wait()

    def _update(self, shares: Shares, divisor: Tensor, skip: Tensor, in_hook: bool = False) -> None:
        """One call of each optimizer, however many buckets: a GPU would wait for the host through many."""
        members: dict[Engine, dict[int, list[Tensor]]] = {}
        for bucket, (share, used) in shares.items():
            engine = self._engine_for(bucket)
            bucket.settle()
            if self._sharded and bucket not in self._own_state:
                self._own_state.add(bucket)
                whole_state.keep_own(self.state, bucket)
                whole_state.fit_for_fusing(self.state, bucket.targets if engine.fused else ())
            for position, target, grad in zip(bucket.positions, bucket.targets, bucket.split(share), strict=True):
                if used[position]:
                    target.grad = grad
                    members.setdefault(engine, {}).setdefault(self._group_of[bucket.params[position]], []).append(
                        target
                    )
        for engine, by_group in members.items():
            engine.update_part(self.param_groups, by_group, self.state, divisor, skip, in_hook=in_hook)
        for bucket in shares:
            for target in bucket.targets:
                target.grad = None
            # If backward still needs one of these weights, autograd now says so instead of using the new value.
            torch.autograd.graph.increment_version(bucket.params)


def _not_finite(scalar: Tensor) -> Tensor:
    return scalar.isfinite().logical_not().float()


def _refuse_step(*_: object) -> None:
    raise RuntimeError("This optimizer no longer gets gradients: step the one that prepare_optimizer returned.")

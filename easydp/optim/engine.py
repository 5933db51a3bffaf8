"""Runs any torch optimizer's own update on a few tensors at a time."""

import inspect
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, optim

from easydp import _torch
from easydp.errors import UsageError

# Exact classes, since a subclass may do anything. These treat each element alone, so a matrix may be cut.
_ELEMENTWISE = (
    optim.Adadelta, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD,
    optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD,
)  # fmt: skip
_FUSED = (optim.Adam, optim.AdamW, optim.SGD)

Group = dict[str, Any]


def check_supported(kind: type[optim.Optimizer]) -> None:
    closure = inspect.signature(kind.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise UsageError(
            f"{kind.__name__} re-runs the model inside its step and treats all parameters as one vector, "
            "so it cannot be driven by gradient hooks: choose a first-order optimizer such as AdamW."
        )


class Engine:
    """A second instance of the user's optimizer, pointed at other groups for each call."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        kind = type(optimizer)
        check_supported(kind)
        self.elementwise = kind in _ELEMENTWISE
        self.needs_sparse = issubclass(kind, optim.SparseAdam)
        self.fused = kind in _FUSED and all(map(_can_fuse, optimizer.param_groups))
        self._torchs_own = self.elementwise or kind in (optim.Adafactor, optim.Adagrad, optim.Muon)
        self.skips_by_zeros = self._torchs_own and not self.fused  # in a hook; another's might divide by zero
        # A scheduler's patched `step` and the user's hooks belong to the whole step, not to each part.
        self._optimizer = object.__new__(kind)
        vars(self._optimizer).update({name: value for name, value in vars(optimizer).items() if name != "step"})
        vars(self._optimizer).update({name: OrderedDict() for name in _torch.hook_tables(optimizer)})

    def update(
        self,
        groups: list[Group],
        state: dict[Tensor, Any],
        divisor: Tensor | None,
        skip: Tensor,
        sparse: bool = False,
        in_hook: bool = False,
    ) -> None:
        """Update the groups' parameters by `.grad / divisor`, unless `skip` is 1. Both are device scalars.

        A hook must not make the host wait to read `skip`. Where `skips_by_zeros`, it zeroes the gradients if `skip`
        is 1; they are then applied, and the weights put back.
        """
        optimizer = self._optimizer
        optimizer.state = state  # type: ignore[assignment]
        if self.fused and not sparse:
            # The kernel divides and skips, so there is no extra pass over memory and no host read.
            optimizer.param_groups = [{**group, "fused": True} for group in groups]
            vars(optimizer).update(grad_scale=divisor, found_inf=skip)
            if isinstance(optimizer, optim.SGD):
                _start_momentum(groups, state)
            optimizer.step()
            return
        by_zeros = in_hook and self.skips_by_zeros
        if not by_zeros and skip.item():
            return
        optimizer.param_groups = groups
        if self.fused:
            vars(optimizer).update(grad_scale=None, found_inf=None)
        params = [p for group in groups for p in group["params"] if p.grad is not None]
        if params and divisor is not None:
            _torch.divide_each([p.grad for p in params], divisor)
        undo = _torch.undo_if(skip, params) if by_zeros else None
        optimizer.step()
        if undo:
            undo()

    def update_part(
        self,
        groups: list[Group],
        members: dict[int, list[Tensor]],
        state: dict[Tensor, Any],
        divisor: Tensor,
        skip: Tensor,
        in_hook: bool = False,
    ) -> None:
        """As `update`, for the tensors in `members` alone, each with the settings of the group of that index."""
        parts = [{**groups[index], "params": tensors} for index, tensors in members.items()]
        before = dict(vars(self._optimizer))
        self.update(parts, state, divisor, skip, in_hook=in_hook)
        if self._torchs_own:  # these keep nothing outside their state
            return
        changed = [key for key, value in vars(self._optimizer).items() if value is not before.get(key)]
        for index, part in zip(members, parts, strict=True):
            changed += [key for key in part if part[key] is not groups[index].get(key)]
        if kept := [key for key in changed if key not in ("params", "param_groups", "state")]:
            raise UsageError(
                f"{type(self._optimizer).__name__} keeps {kept[0]!r} across parameters, so it cannot update a "
                "few at a time: turn off sharding and stepping in backward."
            )


def _can_fuse(group: Group) -> bool:
    chosen_otherwise = group.get("fused") is False or group.get("foreach") or group.get("differentiable")
    return not chosen_otherwise and not group.get("dampening") and all(p.is_floating_point() for p in group["params"])


def _start_momentum(groups: list[Group], state: dict[Tensor, Any]) -> None:
    """Fused SGD leaves its buffers uninitialised if its first step is skipped. Undamped, zeros start it alike."""
    for group in groups:
        for p in group["params"] if group["momentum"] else ():
            if p.grad is not None and state[p].get("momentum_buffer") is None:
                state[p]["momentum_buffer"] = torch.zeros_like(p)

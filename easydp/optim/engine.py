"""Runs any torch optimizer's own update on a few tensors at a time."""

import copy
import inspect
from collections import OrderedDict, defaultdict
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
_NOT_IN_PARTS = "so it cannot update a few at a time: turn off sharding and stepping in backward."

Group = dict[str, Any]


def check_supported(kind: type[optim.Optimizer]) -> None:
    closure = inspect.signature(kind.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise UsageError(
            f"{kind.__name__} re-runs the model inside its step and treats all parameters as one vector, "
            "so it cannot be driven by gradient hooks: choose a first-order optimizer such as AdamW."
        )


class Engine:
    """The user's optimizer, pointed at other groups for the length of each call."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        kind = type(optimizer)
        check_supported(kind)
        self._optimizer = optimizer
        self.elementwise = kind in _ELEMENTWISE
        self.needs_sparse = issubclass(kind, optim.SparseAdam)
        self.fused = kind in _FUSED and all(map(_can_fuse, optimizer.param_groups))
        self._torchs_own = self.elementwise or kind in (optim.Adafactor, optim.Adagrad, optim.Muon)
        self.skips_by_zeros = self._torchs_own and not self.fused  # in a hook; another's might divide by zero

    def check_divisible(self, device: torch.device) -> None:
        """Refuse an optimizer that is seen to update one parameter by another's gradient."""
        if self._torchs_own or self.needs_sparse:
            return
        name = type(self._optimizer).__name__
        if any(isinstance(value, optim.Optimizer) for value in vars(self._optimizer).values()):
            raise UsageError(f"{name} steps another optimizer, which has its own list of parameters, {_NOT_IN_PARTS}")
        try:
            beside_small, beside_large = (self._try_beside(size, device) for size in (0.01, 100))
        except Exception:  # it may need the real parameters; `update_part` still watches it
            return
        if not torch.allclose(beside_small, beside_large, rtol=1e-4, atol=0, equal_nan=True):
            raise UsageError(f"{name} updates each parameter by the others' gradients too, {_NOT_IN_PARTS}")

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
        if self.fused and not sparse:
            if isinstance(self._optimizer, optim.SGD):
                _start_momentum(groups, state)
            # The kernel divides and skips, so there is no extra pass over memory and no host read.
            fused = [{**group, "fused": True} for group in groups]
            _step(self._optimizer, param_groups=fused, state=state, grad_scale=divisor, found_inf=skip)
            return
        by_zeros = in_hook and self.skips_by_zeros
        if not by_zeros and skip.item():
            return
        params = [p for group in groups for p in group["params"] if p.grad is not None]
        if params and divisor is not None:
            _torch.divide_each([p.grad for p in params], divisor)
        undo = _torch.undo_if(skip, params) if by_zeros else None
        _step(self._optimizer, param_groups=groups, state=state)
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
            changed += [key for key in part if key != "params" and part[key] is not groups[index].get(key)]
        if changed:
            raise UsageError(
                f"{type(self._optimizer).__name__} keeps {changed[0]!r} across parameters, {_NOT_IN_PARTS}"
            )

    def _try_beside(self, size: float, device: torch.device) -> Tensor:
        """How a copy of the optimizer moves a small matrix, beside another whose gradients have that size."""
        twin = object.__new__(type(self._optimizer))
        for name, value in vars(self._optimizer).items():
            vars(twin)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
        vars(twin).update({name: value.clone() for name, value in vars(twin).items() if isinstance(value, Tensor)})
        start = torch.linspace(0.1, 1, 16, dtype=torch.float64, device=device).view(4, 4)
        watched, other = (start.clone().requires_grad_() for _ in range(2))
        groups = [{**self._optimizer.param_groups[0], "params": [watched, other], "lr": 0.01}]
        state: dict[Tensor, Any] = defaultdict(dict)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            for step in range(3):
                watched.grad, other.grad = (start * 9 + step).sin(), start * size**step
                _step(twin, param_groups=groups, state=state)
        return watched.detach() - start


def _step(optimizer: optim.Optimizer, **attributes: Any) -> None:
    """With other attributes for a moment. The user's hooks and a scheduler's patch belong to the whole step."""
    attributes.update({name: OrderedDict() for name in _torch.hook_tables(optimizer)})
    own = vars(optimizer)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        type(optimizer).step(optimizer)
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def _can_fuse(group: Group) -> bool:
    chosen_otherwise = group.get("fused") is False or group.get("foreach") or group.get("differentiable")
    return not chosen_otherwise and not group.get("dampening") and all(p.is_floating_point() for p in group["params"])


def _start_momentum(groups: list[Group], state: dict[Tensor, Any]) -> None:
    """Fused SGD leaves its buffers uninitialised if its first step is skipped. Undamped, zeros start it alike."""
    for group in groups:
        for p in group["params"] if group["momentum"] else ():
            if p.grad is not None and state[p].get("momentum_buffer") is None:
                state[p]["momentum_buffer"] = torch.zeros_like(p)

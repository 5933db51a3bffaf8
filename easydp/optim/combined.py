"""Several optimizers as one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from easydp.errors import UsageError


class Combined(Optimizer):
    """Its groups are those of `optimizers`, in order. Each group's "part" is the index of the one that updates it."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
            raise UsageError("A list of optimizers must hold one or more torch optimizers, and nothing else.")
        self.parts = [part for each in optimizers for part in parts_of(each)]
        for index, part in enumerate(self.parts):
            for group in part.param_groups:
                group["part"] = index
        shared = {
            key: value for key, value in self.parts[0].defaults.items() if all(key in p.defaults for p in self.parts)
        }
        super().__init__([group for part in self.parts for group in part.param_groups], shared)
        for part in self.parts:
            self.state.update(part.state)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """A group that names no "part" goes to the last optimizer."""
        self.add_defaults(param_group)
        super().add_param_group(param_group)

    def add_defaults(self, group: dict[str, Any]) -> None:
        for key, value in self.parts[group.setdefault("part", len(self.parts) - 1)].defaults.items():
            group.setdefault(key, value)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for index, part in enumerate(self.parts):
            part.param_groups = [group for group in self.param_groups if group["part"] == index]
            part.state = self.state
            part.step()
        return loss

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "parts": self.parts}


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.parts if isinstance(optimizer, Combined) else [optimizer]

"""What a check trains, and its run in plain PyTorch."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from easydp.errors import UsageError
from easydp.nested import to_device
from easydp.parallel.ranks import Ranks


@dataclass
class Check:
    model: nn.Module | Callable[[], nn.Module]
    batches: list
    loss_fn: Callable[[nn.Module, Any], Tensor]
    optimizer: Callable
    wrapper_options: dict[str, Any]
    in_backward: bool
    clip_norm: float | None
    accumulation: int
    atol: float
    rtol: float
    ignore: list[str]
    seed: int

    def new_model(self) -> nn.Module:
        with _seeded(self.seed, torch.device("cpu")):
            return copy.deepcopy(self.model) if isinstance(self.model, nn.Module) else self.model()

    def new_optimizers(self, model: nn.Module) -> list[Optimizer]:
        bare = getattr(self.optimizer, "func", self.optimizer)  # through functools.partial
        takes_parameters = isinstance(bare, type) and issubclass(bare, Optimizer)
        try:
            made = self.optimizer(model.parameters() if takes_parameters else model)
        except TypeError as error:
            error.add_note("`optimizer` is called with the model: write `lambda model: SGD(model.parameters())`.")
            raise
        return [made] if isinstance(made, Optimizer) else list(made)

    def backward(self, model: nn.Module, ranks: Ranks, step: int, turn: int, rank: int) -> None:
        """Both runs draw the same random numbers for a batch, and get a copy of it that they may change."""
        number = (step * self.accumulation + turn) * ranks.world_size + rank
        with _seeded(self.seed + 1 + number, ranks.device), torch.enable_grad():
            loss = self.loss_fn(model, to_device(copy.deepcopy(self.batches[number]), ranks.device))
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
                raise UsageError(f"loss_fn must return a tensor of one element, but returned {found}.")
            (loss / self.accumulation).backward()

    def tolerance(self, expected: Tensor) -> Tensor:
        return self.atol + self.rtol * wide(expected).abs().nan_to_num()

    def compares(self, name: str) -> bool:
        return not any(fnmatchcase(name, pattern) for pattern in self.ignore)


class PlainRun:
    """The run without the wrapper, in which one process takes each rank's turn."""

    def __init__(self, check: Check, ranks: Ranks, model: nn.Module) -> None:
        self.check, self.ranks, self.model = check, ranks, model.to(ranks.device)
        self.optimizers = check.new_optimizers(model)
        self.weights = dict(model.named_parameters(remove_duplicate=False))
        self.trained = [p for each in self.optimizers for group in each.param_groups for p in group["params"]]
        if not set(self.trained) <= set(self.weights.values()):
            raise UsageError("`optimizer` must be made from the parameters of the model that it is called with.")
        self.norm = 0.0
        self.ranks_differed = False

    def step(self, step: int) -> None:
        start = self._buffers()
        total = self._gradients(step, 0)
        kept = self._buffers()  # as in the wrapper, only rank 0's batches reach BatchNorm's statistics
        first = None if self.ranks_differed else {p: gradient.clone() for p, gradient in total.items()}
        for rank in range(1, self.ranks.world_size):
            self._restore(start)
            for p, gradient in self._gradients(step, rank).items():
                self.ranks_differed |= first is not None and not (p in first and _equal(first[p], gradient))
                total[p] = total[p] + gradient if p in total else gradient
        self._restore(kept)
        for p in self.model.parameters():
            p.grad = total[p] / self.ranks.world_size if p in total else None
        self.norm = float(nn.utils.get_total_norm([wide(p.grad) for p in self.trained if p.grad is not None]))
        if self.check.clip_norm is not None:
            nn.utils.clip_grad_norm_(self.trained, self.check.clip_norm)
        for optimizer in self.optimizers:
            optimizer.step()

    def _gradients(self, step: int, rank: int) -> dict[Tensor, Tensor]:
        self.model.zero_grad()
        for turn in range(self.check.accumulation):
            self.check.backward(self.model, self.ranks, step, turn, rank)
        return {p: p.grad for p in self.model.parameters() if p.grad is not None}

    def _buffers(self) -> dict[str, Tensor]:
        return {name: buffer.detach().clone() for name, buffer in self.model.named_buffers()}

    def _restore(self, saved: dict[str, Tensor]) -> None:
        for name, buffer in self.model.named_buffers():
            if name in saved and saved[name].shape == buffer.shape:  # else it is a cache that the model has rebuilt
                buffer.detach().copy_(saved[name])


def wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32 if tensor.is_floating_point() else torch.float64))


def _equal(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.to_dense(), other.to_dense())


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds Python, NumPy and torch, and leaves them as they were, since this may be the user's own process."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)

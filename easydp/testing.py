"""Checks, on the user's own model, that training through `EasyDataParallel` equals plain PyTorch."""

import copy
import hashlib
import io
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from easydp.cluster import shipping
from easydp.cluster.spawn import spawn
from easydp.errors import UsageError
from easydp.nested import to_device
from easydp.parallel.gpus import Gpus
from easydp.parallel.ranks import Ranks, join
from easydp.parallel.wrapper import EasyDataParallel
from easydp.wording import count

NORM_RTOL = 1e-3
NOISE = 1e-5  # a gradient this far below the model's largest may be nothing but rounding


@dataclass(frozen=True)
class Comparison:
    """What a check that passed has seen."""

    world_size: int
    steps: int
    difference: float  # the largest between the two runs, in any weight or buffer after any step
    movement: float  # the furthest that a weight moved from its start


def assert_same_as_single_process(
    model: nn.Module | Callable[[], nn.Module],
    batches: Iterable[Any],
    loss_fn: Callable[[nn.Module, Any], Tensor],
    optimizer: type[Optimizer] | Callable[[nn.Module], Optimizer | Sequence[Optimizer]],
    *,
    world_size: int | None = None,
    gpus: Gpus | None = None,
    shard: str = "none",
    in_backward: bool = False,
    clip_norm: float | None = None,
    accumulation: int = 1,
    atol: float = 1e-5,
    rtol: float = 0.0,
    ignore: str | Sequence[str] = (),
    seed: int = 0,
    **wrapper_options: Any,
) -> Comparison:
    """Train copies of `model` through the wrapper and in plain PyTorch, and compare them after every step.

    A step takes `world_size * accumulation` of `batches`, dealt to the ranks in turn. The plain run computes
    `loss_fn(model, batch)` for each and averages the gradients. `optimizer(model)` makes the optimizer, or a list
    of them; an optimizer's class will do too. `ignore` holds patterns of names, such as "*.key.bias".

    Ranks are started by `easydp.spawn`, or are those already running. Raises `AssertionError` for a difference or
    a value that is not finite, and `UsageError` for a check that could not have found one.
    """
    __tracebackhide__ = True
    if not isinstance(accumulation, int) or accumulation < 1:
        raise UsageError(f"accumulation={accumulation!r} is not a number of batches: pass 1 or more.")
    if not (atol >= 0 and rtol >= 0):
        raise UsageError(f"atol={atol} and rtol={rtol} must be 0 or more.")
    if isinstance(model, EasyDataParallel):
        raise UsageError("Pass the model before it is wrapped, or a function that makes it: the check wraps a copy.")
    if not callable(optimizer):
        raise UsageError(
            "Each run needs its own optimizer: pass `lambda model: AdamW(model.parameters())` or the like."
        )
    check = _Check(
        model=model,
        batches=list(batches),
        loss_fn=loss_fn,
        optimizer=optimizer,
        wrapper_options={"shard": shard, **wrapper_options},
        in_backward=in_backward,
        clip_norm=clip_norm,
        accumulation=accumulation,
        atol=atol,
        rtol=rtol,
        ignore=[ignore] if isinstance(ignore, str) else list(ignore),
        seed=seed,
    )
    outcome = spawn(_run, check, gpus=gpus, nproc=world_size)[0]
    if isinstance(outcome, Exception):
        raise outcome
    if left := len(check.batches) - outcome.steps * outcome.world_size * accumulation:
        warnings.warn(f"The last {count(left, 'batch', 'es')} did not fill a step, and went unused.", stacklevel=2)
    if world_size is None and outcome.world_size == 1:
        warnings.warn("Only one rank ran. For two on the CPU, pass gpus=[], world_size=2.", stacklevel=2)
    return outcome


@dataclass
class _Check:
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
        return self.atol + self.rtol * _wide(expected).abs().nan_to_num()

    def compares(self, name: str) -> bool:
        return not any(fnmatchcase(name, pattern) for pattern in self.ignore)


class _Plain:
    """The run without the wrapper, in which one process takes each rank's turn."""

    def __init__(self, check: _Check, ranks: Ranks, model: nn.Module) -> None:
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
        self.norm = float(nn.utils.get_total_norm([_wide(p.grad) for p in self.trained if p.grad is not None]))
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


def _run(check: _Check) -> Comparison | Exception:
    """Every rank makes the plain run too, so that none waits for another, and all reach the same verdict."""
    ranks = join()
    per_step = ranks.world_size * check.accumulation
    model = check.new_model()
    # Ranks that were already running have each made their own, maybe at random.
    own = shipping.reply_bytes((model.state_dict(), check.batches)) if ranks.rank == 0 else None
    start, check.batches = shipping.read_reply(io.BytesIO(ranks.exchange(own)[0]))
    steps = len(check.batches) // per_step
    if steps == 0:
        return UsageError(
            f"A step needs {per_step} batches (world_size={ranks.world_size} x accumulation={check.accumulation}), "
            f"and there are {len(check.batches)}: pass enough for several steps."
        )
    reference = copy.deepcopy(model)
    reference.load_state_dict(start)
    plain = _Plain(check, ranks, reference)
    wrapped = EasyDataParallel(model, **check.wrapper_options)
    optimizers = check.new_optimizers(wrapped.module)
    optimizer = wrapped.prepare_optimizer(
        optimizers[0] if len(optimizers) == 1 else optimizers, in_backward=check.in_backward, clip_norm=check.clip_norm
    )
    difference, movement, trained = 0.0, 0.0, False
    for step in range(steps):
        plain.step(step)
        for turn in range(check.accumulation):
            with wrapped.no_sync(turn < check.accumulation - 1):
                check.backward(wrapped, ranks, step, turn, ranks.rank)
        optimizer.step()
        norm = optimizer.grad_norm
        optimizer.zero_grad()
        found = _tensors(wrapped.state_dict())
        problem, largest = _compare(check, plain, found, None if norm is None else float(norm))
        weights = {name: tensor for name, tensor in found.items() if name in plain.weights}
        reports = ranks.exchange((problem, {name: _hash(tensor) for name, tensor in weights.items()}, largest))
        if problem := _first_problem(reports):
            return AssertionError(f"After step {step + 1} of {steps} on {count(ranks.world_size, 'rank')}: {problem}")
        difference = max(difference, *(largest for *_, largest in reports))
        for name in filter(check.compares, weights):
            moved = _gap(weights[name], start[name])
            movement = max(movement, float(moved.max()))
            trained |= bool((moved > check.tolerance(weights[name])).any())
    if not trained:
        return UsageError(
            f"No weight moved by more than the tolerance (the furthest by {movement:.1e}), so a run that trained "
            "nothing would pass too: raise the learning rate, or lower atol and rtol."
        )
    if ranks.world_size > 1 and not any(ranks.exchange(plain.ranks_differed)):
        return UsageError(
            "Every rank had the same gradients, so a run that averaged nothing would pass too: pass different batches."
        )
    return Comparison(ranks.world_size, steps, difference, movement)


def _compare(check: _Check, plain: _Plain, found: dict[str, Tensor], norm: float | None) -> tuple[str | None, float]:
    """What is wrong on this rank, if anything, and the largest difference."""
    expected = _tensors(plain.model.state_dict())
    if odd := sorted(expected.keys() ^ found.keys()):
        return f"only one of the two runs has {odd[0]} in its state_dict().", 0.0
    failures, largest = [], 0.0
    for name, want in expected.items():
        if found[name].shape != want.shape:
            return f"{name} has shape {tuple(found[name].shape)}, and {tuple(want.shape)} in plain PyTorch.", 0.0
        if want.isnan().any() or (name in plain.weights and not want.isfinite().all()):
            return f"{name} is not finite in plain PyTorch, so there is nothing to compare: mend the loss.", 0.0
        if not check.compares(name):
            continue
        gap = _gap(found[name], want)
        largest = max(largest, float(gap.max()))
        wrong = gap > check.tolerance(want)
        if wrong.any():
            at = int(gap.where(wrong, 0).argmax())
            failures.append((float(gap.flatten()[at]), name, at, int(wrong.sum())))
    if failures:
        size, name, at, elements = max(failures)
        got, want = found[name], expected[name]
        index = [int(i) for i in np.unravel_index(at, want.shape)]
        return (
            f"{name} differs from plain PyTorch by {size:.2e} at {index} ({got.flatten()[at].item():.8g} against "
            f"{want.flatten()[at].item():.8g}). {elements:,} of its {want.numel():,} elements, and "
            f"{count(len(failures), 'tensor')} in all, are beyond atol={check.atol:g}, rtol={check.rtol:g}."
            + _rounding_hint(plain, name, at)
        ), largest
    # Adam and clipping hide gradients that are all too large by one factor.
    rtol = max(NORM_RTOL, check.rtol, check.atol, *(torch.finfo(p.dtype).eps for p in plain.trained))
    if norm is not None and not abs(norm - plain.norm) <= check.atol + rtol * plain.norm:
        return f"the gradient norm is {norm:.6g}, and {plain.norm:.6g} in plain PyTorch.", largest
    return None, largest


def _first_problem(reports: list[tuple[str | None, dict[str, bytes], float]]) -> str | None:
    for rank, (problem, *_) in enumerate(reports):
        if problem:
            return f"on rank {rank}, {problem}" if rank else problem
    for rank, (_, hashes, largest) in enumerate(reports):
        for name in hashes:
            if hashes[name] != reports[0][1][name]:
                return f"ranks 0 and {rank} disagree on {name}, though no weight is off by more than {largest:.2e}."
    return None


def _rounding_hint(plain: _Plain, name: str, at: int) -> str:
    gradient = plain.weights[name].grad if name in plain.weights else None
    if gradient is None:
        return ""
    own = float(gradient.flatten()[at].abs())
    top = max(float(p.grad.abs().max()) for p in plain.weights.values() if p.grad is not None and p.numel())
    if not 0 < own < NOISE * top:
        return ""
    return (
        f" The gradient there is only {own:.1e}, which may be rounding noise that Adam and its kin scale up. "
        f"To tell, check with SGD or in float64, or pass ignore={name!r}."
    )


def _tensors(state: dict[str, Any]) -> dict[str, Tensor]:
    return {name: value.detach().cpu() for name, value in state.items() if isinstance(value, Tensor) and value.numel()}


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32 if tensor.is_floating_point() else torch.float64))


def _gap(one: Tensor, other: Tensor) -> Tensor:
    """The size of each difference: infinite for a NaN, and 0 for equal infinities, as in a mask."""
    return (_wide(one) - _wide(other)).abs().nan_to_num(torch.inf, torch.inf).masked_fill(one == other, 0)


def _equal(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.to_dense(), other.to_dense())


def _hash(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.contiguous().flatten().view(torch.uint8).numpy().data).digest()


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

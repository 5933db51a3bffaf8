"""Checks, on the user's own model, that training through `EasyDataParallel` equals plain PyTorch."""

import copy
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from easydp.cluster import shipping
from easydp.cluster.spawn import spawn
from easydp.errors import UsageError
from easydp.parallel import collectives
from easydp.parallel.gpus import Gpus
from easydp.parallel.ranks import join
from easydp.parallel.wrapper import EasyDataParallel
from easydp.testing.comparing import NOISE, NORM_RTOL, compare, digest, first_problem, gaps, saved_tensors
from easydp.testing.plain import Check, PlainRun
from easydp.wording import count

__all__ = ["NOISE", "NORM_RTOL", "Comparison", "assert_same_as_single_process"]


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
    check = Check(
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


def _run(check: Check) -> Comparison | Exception:
    """Every rank makes the plain run too, so that none waits for another, and all reach the same verdict."""
    ranks = join()
    per_step = ranks.world_size * check.accumulation
    model = check.new_model()
    # Ranks that were already running have each made their own, maybe at random.
    own = shipping.reply_bytes((model.state_dict(), check.batches)) if ranks.rank == 0 else b""
    start, check.batches = shipping.read_reply(io.BytesIO(collectives.value_of(ranks, 0, own)))
    steps = len(check.batches) // per_step
    if steps == 0:
        return UsageError(
            f"A step needs {per_step} batches (world_size={ranks.world_size} x accumulation={check.accumulation}), "
            f"and there are {len(check.batches)}: pass enough for several steps."
        )
    reference = copy.deepcopy(model)
    reference.load_state_dict(start)
    plain = PlainRun(check, ranks, reference)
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
        found = saved_tensors(wrapped.state_dict())
        problem, largest = compare(check, plain, found, None if norm is None else float(norm))
        weights = {name: tensor for name, tensor in found.items() if name in plain.weights}
        reports = ranks.exchange((problem, {name: digest(tensor) for name, tensor in weights.items()}, largest))
        if problem := first_problem(reports):
            return AssertionError(f"After step {step + 1} of {steps} on {count(ranks.world_size, 'rank')}: {problem}")
        difference = max(difference, *(largest for *_, largest in reports))
        for name in filter(check.compares, weights):
            moved = gaps(weights[name], start[name])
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

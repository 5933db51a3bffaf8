"""Converts optimizer state between whole, by parameter, and this rank's part, by bucket target.

Whole state waits under its parameter, wherever it was loaded, until the parameter's bucket is first updated.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from easydp.errors import UsageError
from easydp.parallel.buckets import Bucket

State = defaultdict[Tensor, Any]

# The shape cannot tell these counters from per-element state when the parameter is a scalar.
_COUNTERS = ("step", "mu_product", "eta", "mu")


def check_shapes(saved: dict[Any, Any], params: dict[Any, Tensor]) -> None:
    """For element-wise optimizers. A fused kernel would not notice another model's state, and read past its end."""
    for index, p in params.items():
        for key, value in saved.get(index, {}).items():
            if isinstance(value, Tensor) and key not in _COUNTERS and value.shape != p.shape:
                raise UsageError(
                    f"The saved {key} of parameter {index} has shape {tuple(value.shape)}, and the parameter "
                    f"{tuple(p.shape)}: this is the state of another model, or of its parameters in another order."
                )


def keep_own(state: State, bucket: Bucket) -> None:
    """Cut the whole state of the bucket's parameters down to what this rank updates, and move that to its device."""
    wholes = [state.pop(p, {}) for p in bucket.params]
    for index, (position, target) in enumerate(zip(bucket.positions, bucket.targets, strict=True)):
        for key, value in wholes[position].items():
            if isinstance(value, Tensor):
                per_element = value.shape == bucket.params[position].shape and key not in _COUNTERS
                value = _like(target, key, bucket.part_of(index, value) if per_element else value)
            state[target][key] = value


def fit_for_fusing(state: State, params: Iterable[Tensor]) -> None:
    """Fused kernels read the step count on the device, and take the rest to lie in memory as the parameter does."""
    for p in params:
        for key, value in state.get(p, {}).items():
            if key == "step":
                state[p][key] = torch.as_tensor(value).to(p.device, torch.float32)
            elif isinstance(value, Tensor) and not value.is_sparse and value.stride() != p.stride():
                state[p][key] = torch.empty_like(p).copy_(value)


def collect(state: State, buckets: list[Bucket]) -> State:
    """Whole state on the CPU, on every rank. It is exchanged a bucket at a time, to bound the memory in transit."""
    targets = {target for bucket in buckets for target in bucket.targets}
    whole: State = defaultdict(dict, {p: waiting for p, waiting in state.items() if p not in targets})
    for bucket in buckets:
        own = {
            position: {key: v.to("cpu", copy=True) if isinstance(v, Tensor) else v for key, v in state[target].items()}
            for position, target in zip(bucket.positions, bucket.targets, strict=True)
            if state.get(target) and bucket.ranks.rank < bucket.ranks.world_size // bucket.copies
        }
        by_rank = bucket.ranks.exchange(own)
        for position, p in enumerate(bucket.params):
            pieces = [theirs[position] for theirs in by_rank if position in theirs]
            for key, value in pieces[0].items() if pieces else ():
                if isinstance(value, Tensor) and value.dim():
                    value = bucket.whole_of(position, [piece[key] for piece in pieces])
                whole[p][key] = value
    return whole


def _like(target: Tensor, key: str, value: Tensor) -> Tensor:
    """A copy, of the type and on the device that `load_state_dict` would give it."""
    if key == "step":
        return value.clone()
    dtype = target.dtype if target.is_floating_point() and value.is_floating_point() else value.dtype
    return value.to(target.device, dtype, copy=True)

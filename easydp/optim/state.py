"""Converts optimizer state between whole, by parameter, and this rank's part, by bucket target."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from easydp.parallel.buckets import Bucket, CutBucket, OwnedBucket

State = defaultdict[Tensor, Any]


def keep_own(state: State, buckets: list[Bucket]) -> None:
    """Cut whole state down to what this rank updates, in place."""
    for bucket in buckets:
        if isinstance(bucket, OwnedBucket) and not bucket.targets:
            for p in bucket.params:
                state.pop(p, None)
        elif isinstance(bucket, CutBucket):
            wholes = [state.pop(p, {}) for p in bucket.params]
            for position, target, span in zip(bucket.positions, bucket.targets, bucket.spans, strict=True):
                p = bucket.params[position]
                for key, value in wholes[position].items():
                    if _per_element(key, value, p):
                        value = value.permute(p.dim_order()).reshape(-1)[span]
                    state[target][key] = value.clone() if isinstance(value, Tensor) else value


def collect(state: State, buckets: list[Bucket]) -> State:
    """Whole state on the CPU, on every rank. It is exchanged a bucket at a time, to bound the memory in transit."""
    whole: State = defaultdict(dict)
    for bucket in buckets:
        own = {
            position: {key: v.to("cpu", copy=True) if isinstance(v, Tensor) else v for key, v in state[target].items()}
            for position, target in zip(bucket.positions, bucket.targets, strict=True)
            if state.get(target)
        }
        by_rank = bucket.ranks.exchange(own)
        for position, p in enumerate(bucket.params):
            pieces = [theirs[position] for theirs in by_rank if position in theirs]
            for key, value in pieces[0].items() if pieces else ():
                if isinstance(bucket, CutBucket) and isinstance(value, Tensor) and value.dim() == 1:
                    value = torch.cat([piece[key] for piece in pieces]).as_strided(p.shape, p.stride())
                whole[p][key] = value
    return whole


def _per_element(key: str, value: object, param: Tensor) -> bool:
    # The shape cannot tell these counters from per-element state when the parameter is a scalar.
    counters = ("step", "mu_product", "eta", "mu")
    return isinstance(value, Tensor) and value.shape == param.shape and key not in counters

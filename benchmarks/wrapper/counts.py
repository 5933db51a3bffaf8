"""What one rank does in a step, counted. Under the fake process group it can be one rank of a thousand.

Wrap the model inside `fake_group(1024)`, and give it to `count_step` there.
"""

import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import nn
from torch._ops import OpOverload

from benchmarks.wrapper.dispatch import Watcher, is_collective, tensors, written
from easydp._torch.fake import fake_group

__all__ = ["Counts", "count_step", "fake_group"]


@dataclass(frozen=True)
class Counts:
    collectives: int
    operations: int  # dispatched, collectives included
    python_calls: int  # made from Python, to functions in Python or C
    updated_elements: int  # of weights, by this rank's optimizer


def count_step(model: nn.Module, step: Callable[[], object], warmup: int = 2) -> Counts:
    """Runs `step` `warmup + 2` times, since watching operations makes Python calls of its own. For CPU models."""
    for _ in range(warmup):
        step()
    python_calls = _python_calls(step)
    with _Operations(model) as seen:
        step()
    return Counts(seen.collectives, seen.operations, python_calls, sum(seen.updated.values()))


def _python_calls(step: Callable[[], object]) -> int:
    calls = 0

    def profile(_frame: FrameType, event: str, _argument: Any) -> None:
        nonlocal calls
        calls += event in ("call", "c_call")

    gc.collect()  # or the finalisers of earlier models could run, and count, in this step
    before = sys.getprofile()
    sys.setprofile(profile)
    try:
        step()
    finally:
        sys.setprofile(before)
    return calls


class _Operations(Watcher):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.collectives = self.operations = 0
        self.updated: dict[int, int] = {}  # elements by address, as an update may write a weight several times
        self._weights = {p.untyped_storage() for p in tensors(list(model.parameters()))}

    def saw(self, op: OpOverload, arguments: dict[str, Any], result: Any) -> None:
        self.operations += 1
        if is_collective(op):
            self.collectives += 1
        elif "copy" not in op._opname:  # a copy into a weight brings what was computed elsewhere
            for tensor in written(op, arguments):
                if tensor.numel() and tensor.untyped_storage() in self._weights:
                    self.updated[tensor.data_ptr()] = tensor.numel()

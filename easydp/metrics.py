"""Keeps each step's figures on the device, and fetches them in batches."""

import math
import resource
import time
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from easydp.callbacks.base import Record
from easydp.memory.hardware import largest_resident_bytes, resident_bytes

FETCH_SECONDS = 1.0

Moment = float | torch.cuda.Event


@dataclass(frozen=True)
class _Step:
    number: int
    lr: float
    values: tuple[Tensor, Tensor, Tensor]  # loss, gradient norm and tokens, each already over all ranks
    start: Moment
    end: Moment
    rows: Iterable[int]


class StepLog:
    """`add` reads nothing from the device. `fetch` reads it once, and needs no other rank."""

    def __init__(self, device: torch.device, withheld_key: str) -> None:
        self._device = device
        self._withheld_key = withheld_key  # marks a step whose gradient was not finite
        self._steps: list[_Step] = []
        self._fetched = -math.inf
        self.restart_clock()

    def restart_clock(self) -> None:
        """Leave the time since the last step, such as an evaluation's, out of the next one."""
        self._last = self._now()

    def add(
        self, number: int, lr: float, loss: Tensor, grad_norm: Tensor, tokens: Tensor, rows: Iterable[int] = ()
    ) -> None:
        start, self._last = self._last, self._now()
        self._steps.append(_Step(number, lr, (loss, grad_norm, tokens), start, self._last, rows))

    @property
    def due(self) -> bool:
        return time.monotonic() - self._fetched >= FETCH_SECONDS

    def fetch(self) -> list[Record]:
        steps, self._steps = self._steps, []
        if not steps:
            return []
        columns = [torch.stack(column).double() for column in zip(*(step.values for step in steps), strict=True)]
        records = []
        for step, (loss, grad_norm, tokens) in zip(steps, torch.stack(columns, dim=1).tolist(), strict=True):
            seconds = _seconds(step.start, step.end)
            record: Record = {
                "step": step.number,
                "train/loss": loss,
                "train/lr": step.lr,
                "train/grad_norm": grad_norm,
                "train/tokens": int(tokens),
                "perf/step_s": seconds,
                "perf/tokens_per_s": tokens / seconds,
            }
            if not math.isfinite(grad_norm):
                record |= {self._withheld_key: 1, "train/rows": sorted(map(int, step.rows))}
            records.append(record)
        self._fetched = time.monotonic()
        return records

    def _now(self) -> Moment:
        """The host runs ahead of a GPU, so there the end of a step is an event in the stream."""
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def _seconds(start: Moment, end: Moment) -> float:
    if isinstance(start, float) and isinstance(end, float):
        return end - start
    assert not isinstance(start, float) and not isinstance(end, float)
    return start.elapsed_time(end) / 1000


def peak_memory_bytes(device: torch.device) -> int:
    """On CUDA the most that tensors took; on a CPU this process's peak resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # On Linux, getrusage would count the launcher's memory from before this process was started.
    return resident_bytes("VmHWM") or largest_resident_bytes(resource.RUSAGE_SELF)

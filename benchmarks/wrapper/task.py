"""One run, as it is described to its processes, and what it measured."""

from dataclasses import dataclass
from typing import Any

from benchmarks.wrapper.workloads import ROWS

Record = dict[str, Any]
"""The figures of one contender in one run, with the `section`, `model` and `contender` that they belong to."""


@dataclass(frozen=True)
class Task:
    section: str
    model: str
    contenders: list[str]  # more than one only where memory is not measured
    device: str = "cpu"
    ranks: int = 2
    fake: bool = False  # one process plays rank 0
    rows: int = ROWS
    steps: int = 1
    warmup: int = 2
    tiny: bool = False

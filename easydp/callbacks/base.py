"""What a callback is told, and when."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from easydp.config import Config

Record = dict[str, float]
"""One line of metrics.jsonl: `step` with either `train/*` and `perf/*` values, or `eval/*` values."""


@dataclass(frozen=True)
class Run:
    """The facts of a run that are fixed before its first step."""

    config: Config
    dir: Path
    rank: int
    world_size: int
    steps: int
    train_examples: int
    description: dict[str, str]  # the start-up summary, in order: "model" -> "bert-base, 110M parameters"


class Callback:
    """Observes a run and never changes its maths. Every method is called on every rank."""

    def on_start(self, run: Run) -> None:
        """Before the first evaluation or step."""

    def on_step(self, run: Run, step: int) -> None:
        """After each step, counted from 1. On a GPU its work may still be queued."""

    def on_metrics(self, run: Run, records: list[Record]) -> None:
        """The records since the last call, oldest first: about once a second, and around an evaluation."""

    def on_end(self, run: Run, summary: dict[str, Any]) -> None:
        """Once, however the run ended. `summary` is the content of summary.json."""

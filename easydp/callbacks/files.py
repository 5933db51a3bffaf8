"""metrics.jsonl and summary.json."""

import json
import math
from typing import Any

from easydp.callbacks.base import Callback, Record, Run


class RunFiles(Callback):
    def on_start(self, run: Run) -> None:
        if run.rank == 0:
            run.dir.mkdir(parents=True, exist_ok=True)
            (run.dir / "metrics.jsonl").write_bytes(b"")

    def on_metrics(self, run: Run, records: list[Record]) -> None:
        if run.rank == 0:
            with (run.dir / "metrics.jsonl").open("a") as file:
                file.write("".join(json.dumps(_strict(record)) + "\n" for record in records))

    def on_end(self, run: Run, summary: dict[str, Any]) -> None:
        if run.rank == 0:
            run.dir.mkdir(parents=True, exist_ok=True)
            partial = run.dir / ".summary.json.partial"
            partial.write_text(json.dumps(_strict(summary), indent=2, default=str) + "\n")
            partial.replace(run.dir / "summary.json")


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, and most parsers refuse Python's spelling of them."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

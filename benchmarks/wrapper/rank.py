"""One process of a run: reads FOLDER/task.json, and as the first rank writes FOLDER/records.json."""

import json
import os
import sys
from pathlib import Path

import torch

from benchmarks import ranks
from benchmarks.wrapper import measure
from benchmarks.wrapper.task import Record, Task


def run(task: Task, device: torch.device) -> list[Record]:
    """A real task needs its process group to exist; a fake one makes its own."""
    figures = _faked(task, device) if task.fake else _real(task, device)
    shared = {"section": task.section, "model": task.model, "ranks": task.ranks, "fake": task.fake}
    return [shared | {"contender": name} | own for name, own in figures.items()]


def _real(task: Task, device: torch.device) -> dict[str, Record]:
    if task.section == "overhead":
        return measure.overhead(task, device)
    section = {"models": measure.models, "gradients": measure.gradients}[task.section]
    return {name: section(task, name, device) for name in task.contenders}


def _faked(task: Task, device: torch.device) -> dict[str, Record]:
    from benchmarks.wrapper.counts import fake_group

    if task.section == "overhead":
        with fake_group(task.ranks):
            return measure.overhead(task, device)
    figures = {}
    for name in task.contenders:
        with fake_group(task.ranks):
            figures[name] = measure.scale(task, name, device)
    return figures


def main(folder: Path) -> None:
    task = Task(**json.loads((folder / "task.json").read_text()))
    if task.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or a wrapper could move its model to a GPU
    records = run(task, torch.device("cpu") if task.fake else ranks.join(task.device))
    if task.fake or ranks.is_first():
        (folder / "records.json").write_text(json.dumps(records))
    ranks.leave()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

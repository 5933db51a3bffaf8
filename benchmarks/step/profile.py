"""One rank of easydp under torch.profiler. It repeats the job's unprofiled run, row for row."""

import shutil
import sys
import time
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, record_function

from benchmarks import ranks
from benchmarks.job import Job
from benchmarks.step import operations
from easydp.callbacks.base import Callback, Run
from easydp.callbacks.defaults import default_callbacks
from easydp.config_file import load_config
from easydp.fast import cpu
from easydp.parallel.buckets import Bucket
from easydp.parallel.collectives import Pending
from easydp.targets import locate
from easydp.trainer import Trainer


class Profile(Callback):
    """Profiles the steps after the warm-up."""

    def __init__(self, job: Job) -> None:
        self.settings = job.settings
        cuda = [ProfilerActivity.CUDA] if job.settings.device == "cuda" else []
        self.profiler = profile(activities=[ProfilerActivity.CPU, *cuda], record_shapes=True)
        self.start = self.seconds = 0.0

    def on_step(self, run: Run, step: int) -> None:
        device = torch.device(self.settings.device)
        if step == self.settings.warmup:
            self.profiler.start()
            ranks.gather(None)  # a rank whose profiler started late would count as the others' waiting
            ranks.synchronize(device)
            self.start = time.perf_counter()
        elif step == run.steps:
            ranks.synchronize(device)
            self.seconds = time.perf_counter() - self.start
            self.profiler.stop()


def _labelled(function: Callable[..., Any], label: str) -> Callable[..., Any]:
    @wraps(function)
    def labelled(*args: Any, **kwargs: Any) -> Any:
        with record_function(label):
            return function(*args, **kwargs)

    return labelled


def main(job: Job) -> None:
    # Waiting is no operation to the profiler, and the copies that feed a collective look like any others.
    for owner, name in [(dist.Work, "wait"), (Pending, "wait"), (Bucket, "pack")]:
        setattr(owner, name, _labelled(getattr(owner, name), operations.COMMUNICATION))
    cpu.dropout = _labelled(cpu.dropout, operations.DROPOUT)

    config = load_config(job.easydp_dir / "config.yaml")
    config.run.dir = str(job.dir / "profiled")
    recipe = locate(config.recipe["_target_"])(config)
    profiled = Profile(job)
    Trainer(recipe, [*default_callbacks(config), profiled]).fit()

    events = profiled.profiler.events()
    flops = sum(ranks.gather(operations.multiplied(events)))
    if ranks.is_first():
        seconds = operations.breakdown(events, profiled.seconds, job.settings.device)
        job.write_result({"flops": flops, "seconds": seconds})
        table = profiled.profiler.key_averages().table(sort_by="self_cpu_time_total", row_limit=60)
        (job.dir / "operations.txt").write_text(table)
        shutil.rmtree(job.dir / "profiled" / "model")
    ranks.leave()


if __name__ == "__main__":
    main(Job.read(Path(sys.argv[1])))

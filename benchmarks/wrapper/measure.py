"""What a rank does in each section. Each function needs a process group, and returns the same on every rank."""

import time
from collections.abc import Callable
from dataclasses import asdict
from statistics import mean, median

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks import ranks
from benchmarks.job import BenchmarkError
from benchmarks.wrapper import workloads
from benchmarks.wrapper.contenders import BY_NAME
from benchmarks.wrapper.task import Record, Task
from easydp.parallel import buckets

Step = Callable[[], Tensor]
_TURN = 5  # steps that a contender runs before the next has its turn


def models(task: Task, name: str, device: torch.device) -> Record:
    _, step = _prepare(task, name, device)
    for _ in range(task.warmup):
        step()
    dist.barrier()
    seconds, losses = zip(*(_timed(step, device) for _ in range(task.steps)), strict=True)
    times, peaks, last = zip(*ranks.gather((median(seconds), ranks.peak_memory(device), losses[-1])), strict=True)
    return {"seconds": max(times), "peak_memory_bytes": max(peaks), "loss": mean(last)}


def gradients(task: Task, name: str, device: torch.device) -> Record:
    # Imported here, so that the ranks whose memory is measured load nothing that their contender does not.
    from benchmarks.wrapper.gradient_meter import GradientMeter

    model, step = _prepare(task, name, device, tied=False)
    with GradientMeter(model) as meter:
        for _ in range(task.warmup + 1):
            step()
    everyone = ranks.gather(asdict(meter.peaks))
    sizes = [p.nbytes for p in model.parameters()]
    return {
        **{key: max(peaks[key] for peaks in everyone) for key in everyone[0]},
        "whole": sum(sizes),
        "limit": max(sizes) + 2 * buckets.BUCKET_BYTES,
    }


def overhead(task: Task, device: torch.device) -> dict[str, Record]:
    """Contenders take short turns in one process, so that a drift in the machine's speed meets them all."""
    steps = {name: _prepare(task, name, device)[1] for name in task.contenders}
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for step in steps.values():
        for _ in range(task.warmup):
            step()
    for done in range(0, task.steps, _TURN):
        for name, step in steps.items():
            dist.barrier()
            seconds[name] += [_timed(step, device)[0] for _ in range(min(_TURN, task.steps - done))]
    return {name: {"seconds": max(ranks.gather(median(times)))} for name, times in seconds.items()}


def scale(task: Task, name: str, device: torch.device) -> Record:
    from benchmarks.wrapper.counts import count_step

    model, step = _prepare(task, name, device)
    counts = count_step(model, step, task.warmup)
    _timed(step, device)  # for its check of the loss
    return asdict(counts) | {"largest_parameter": max(p.numel() for p in model.parameters())}


def _prepare(task: Task, name: str, device: torch.device, tied: bool = True) -> tuple[nn.Module, Step]:
    work = workloads.build(task.model, dist.get_rank(), task.rows, tiny=task.tiny, tied=tied)
    model, optimizer = BY_NAME[name].wrap(work, device)
    torch.manual_seed(dist.get_rank())  # the same dropout for all, whatever their set-up drew
    return model, work.stepper(model, optimizer)


def _timed(step: Step, device: torch.device) -> tuple[float, float]:
    """The seconds that a step took, and its loss."""
    ranks.synchronize(device)
    start = time.perf_counter()
    loss = step()
    ranks.synchronize(device)
    seconds = time.perf_counter() - start
    if not loss.isfinite():
        raise BenchmarkError(f"The loss is {loss.item()}, so updates may have been skipped and the run is void.")
    return seconds, loss.item()

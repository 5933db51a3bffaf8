"""One rank's part in measuring the matrix-multiply peak.

All ranks multiply at once, as they do in training: alone, a core may have more cache and a higher clock.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoConfig

from benchmarks import ranks
from benchmarks.job import Job, Settings

Multiply = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
Shape = tuple[int, int, int]  # rows, inputs, outputs

WINDOWS = 3
WINDOW_SECONDS = 0.3


def backends(device: torch.device, dtype: torch.dtype) -> dict[str, Multiply]:
    found: dict[str, Multiply] = {"torch's default": torch.nn.functional.linear}
    if device.type == "cpu":
        probe = torch.ones(2, 2, dtype=dtype)
        try:
            _onednn(probe, probe)
        except (AttributeError, RuntimeError):  # a build without it, or a CPU without this precision
            return found
        found["oneDNN"] = _onednn
    return found


def _onednn(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, None, "none", [], "")


def shapes(settings: Settings) -> list[Shape]:
    """Large squares, and the model's own layers on a rank's largest batch."""
    width = AutoConfig.from_pretrained(settings.model).hidden_size
    rows = settings.batch_size // settings.ranks * settings.max_length
    sides = (4096, 8192) if settings.device == "cuda" else (1024, 2048)
    own = [(rows, width, width), (rows, width, 4 * width), (rows, 4 * width, width)]
    return [*((side, side, side) for side in sides), *own]


def rate(multiply: Multiply, shape: Shape, device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of all ranks together, in their best window."""
    rows, inputs, outputs = shape
    x, weight = (torch.randn(n, inputs, device=device, dtype=dtype) for n in (rows, outputs))
    multiply(x, weight)
    best = 0.0
    for _ in range(WINDOWS):
        ranks.synchronize(device)
        dist.barrier()
        start, calls = time.perf_counter(), 0
        while time.perf_counter() - start < WINDOW_SECONDS:
            multiply(x, weight)
            calls += 1
        ranks.synchronize(device)
        own = 2 * rows * inputs * outputs * calls / (time.perf_counter() - start)
        best = max(best, sum(ranks.gather(own)))
    return best


def main(job: Job) -> None:
    device = ranks.join(job.settings.device)
    dtype = torch.bfloat16 if job.settings.precision == "bf16" else torch.float32
    sizes = shapes(job.settings)
    peaks = {
        name: max(rate(multiply, shape, device, dtype) for shape in sizes)
        for name, multiply in backends(device, dtype).items()
    }
    if ranks.is_first():
        job.write_result(peaks)
    ranks.leave()


if __name__ == "__main__":
    main(Job.read(Path(sys.argv[1])))

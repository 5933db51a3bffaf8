"""Plans a Llama on `meta` for GPUs. Arguments: FOLDER given|open tiny|full."""

import sys
import time
from pathlib import Path

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import easydp
from benchmarks import ranks
from benchmarks.job import Job


def main(job: Job, case: str, tiny: bool) -> None:
    settings = job.settings
    small = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**small) if tiny else LlamaConfig())

    def batch(rows: int) -> dict[str, Tensor]:
        ids = torch.zeros(rows, settings.max_length, dtype=torch.long)
        return {"input_ids": ids, "labels": ids}

    given = {"batch": batch(2), "shard": "full", "recompute": "full"}
    arguments = given if case == "given" else {"batch": batch, "batch_size": settings.batch_size}
    start = time.perf_counter()
    plan = easydp.plan_memory(
        model, device="cuda", ranks=settings.ranks, budget="80GiB", precision=settings.precision, **arguments
    )
    job.write_result(
        {
            "planning_seconds": time.perf_counter() - start,
            "peak_memory_bytes": ranks.peak_memory(torch.device("cpu")),
            "parameters": model.num_parameters(),
            "plan": str(plan),
        }
    )


if __name__ == "__main__":
    main(Job.read(Path(sys.argv[1])), sys.argv[2], sys.argv[3] == "tiny")

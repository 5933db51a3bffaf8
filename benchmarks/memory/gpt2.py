"""A GPT-2 in a loop of the user's own. Arguments: FOLDER plan|train tiny|full SHARD RECOMPUTE IN_BACKWARD."""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel

import easydp
from benchmarks import ranks
from benchmarks.job import Job
from benchmarks.memory.meter import RankMeter

TOKENS = 384  # in the one row of a rank


def _build(tiny: bool) -> tuple[nn.Module, dict[str, Tensor]]:
    distilgpt2 = GPT2Config(n_layer=6)
    small = GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=2000, bos_token_id=0, eos_token_id=0)
    config = small if tiny else distilgpt2
    ids = torch.randint(config.vocab_size, (1, TOKENS))
    return GPT2LMHeadModel(config).train(), {"input_ids": ids, "labels": ids}


def plan(job: Job, tiny: bool, shard: str, recompute: str, in_backward: bool) -> None:
    model, batch = _build(tiny)
    layout = {"shard": shard, "recompute": recompute, "in_backward": in_backward}
    made = easydp.plan_memory(model, batch, device=job.settings.device, ranks=job.settings.ranks, **layout)
    made.save(job.dir / "result.json")


def train(job: Job, tiny: bool, shard: str, recompute: str, in_backward: bool) -> None:
    device = ranks.join(job.settings.device)
    meter = RankMeter(device)
    module, batch = _build(tiny)
    batch = {name: tensor.to(device) for name, tensor in batch.items()}
    model = easydp.EasyDataParallel(easydp.recompute(module, recompute), shard=shard)
    optimizer = model.prepare_optimizer(torch.optim.AdamW(model.parameters()), in_backward=in_backward)
    for _ in range(job.settings.warmup + job.settings.steps):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    figures = meter.finish()
    if ranks.is_first():
        job.write_result(figures)
    ranks.leave()


if __name__ == "__main__":
    folder, action, size, shard, recompute, in_backward = sys.argv[1:]
    main = {"plan": plan, "train": train}[action]
    main(Job.read(Path(folder)), size == "tiny", shard, recompute, in_backward == "True")

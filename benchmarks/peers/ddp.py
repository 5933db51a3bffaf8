"""A plain DistributedDataParallel loop, with the advice of PyTorch's performance tuning guide."""

import sys
from itertools import islice
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks import ranks
from benchmarks.job import CLIP_NORM, LEARNING_RATE, WEIGHT_DECAY, Job
from benchmarks.peers.inputs import load, loader_workers
from benchmarks.peers.meter import Meter


def main(job: Job) -> None:
    settings = job.settings
    device = ranks.join(settings.device)
    model, examples, collator = load(job)
    model.to(device).train()
    meter = Meter(job, model)
    wrapped = DistributedDataParallel(
        model, find_unused_parameters=False, gradient_as_bucket_view=True, broadcast_buffers=False
    )
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=LEARNING_RATE, fused=True)
    sampler = DistributedSampler(examples, seed=job.seed)
    loader = DataLoader(
        examples,
        batch_size=settings.batch_size // settings.ranks,
        sampler=sampler,
        collate_fn=collator,
        num_workers=loader_workers(job),
        persistent_workers=loader_workers(job) > 0,
        pin_memory=device.type == "cuda",
    )

    for epoch, steps in enumerate([settings.warmup, settings.steps]):
        sampler.set_epoch(epoch)
        for batch in islice(loader, steps):
            inputs = {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}
            with torch.autocast(device.type, torch.bfloat16, enabled=settings.precision == "bf16"):
                loss = wrapped(**inputs).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
            optimizer.step()
            optimizer.zero_grad()
            meter.step_ended()

    meter.finish()
    ranks.leave()


if __name__ == "__main__":
    main(Job.read(Path(sys.argv[1])))

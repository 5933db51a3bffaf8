"""Trains a generated model through the wrapper and in plain PyTorch, and compares the two. Runs inside a rank."""

import copy
import random
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
from torch import nn, optim

from easydp import EasyDataParallel
from easydp.parallel import buckets
from easydp.parallel.ranks import join
from stream import late_collectives

OPTIMIZERS = {
    "adamw": partial(optim.AdamW, lr=0.01, weight_decay=0.1, eps=1e-4),
    "sgd": partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01),
    "rmsprop": partial(optim.RMSprop, lr=0.003, eps=1e-3),  # element-wise, but not fused
    "adafactor": partial(optim.Adafactor, lr=0.01),  # needs whole matrices
}


class Net(nn.Module):
    """Odd sizes, a tied table, a channels-last kernel, a scalar, and layers that are frozen, rare or never used."""

    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        widths = [draw.randint(3, 40) for _ in range(draw.randint(2, 5))]
        self.embed = nn.Embedding(11, widths[0])
        self.layers = nn.ModuleList(map(nn.Linear, widths, [*widths[1:], widths[0]]))
        self.conv = nn.Conv2d(2, 3, (1, 2)).to(memory_format=torch.channels_last)
        self.rare, self.never, self.frozen = (nn.Linear(widths[0], widths[0]) for _ in range(3))
        self.frozen.requires_grad_(False)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.head = nn.Linear(widths[0], 11)
        self.head.weight = self.embed.weight

    def forward(self, ids, use_rare):
        x = self.embed(ids)
        x = x + self.conv(x.view(2, 2, 1, -1)).mean()
        for layer in self.layers:
            x = layer(x).tanh()
        x = self.frozen(self.rare(x) if use_rare else x)
        return nn.functional.cross_entropy(self.head(x * self.gain), ids.roll(1))


def batch(step, rank, micro, device):
    ids = torch.randint(11, (4,), generator=torch.Generator().manual_seed(step * 100 + rank * 10 + micro))
    return ids.to(device), (step, rank, micro) in {(0, 0, 0), (3, 1, 0)}


def make_optimizer(name, net):
    params = list(net.parameters())
    matrices, rest = [p for p in params if p.dim() > 1], [p for p in params if p.dim() <= 1]
    return OPTIMIZERS[name]([{"params": matrices}, {"params": rest, "weight_decay": 0.0, "lr": 0.02}])


def matches_plain(shard, in_backward, clip, accumulate, name, seed=0, late=False):
    small_buckets = mock.patch.object(buckets, "BUCKET_BYTES", random.Random(seed).choice([256, 2048, 2**20]))
    with small_buckets, late_collectives() if late else nullcontext(()) as unwaited:
        _compare(shard, in_backward, clip, accumulate, name, seed)
        assert not unwaited


def _compare(shard, in_backward, clip, accumulate, name, seed):
    ranks = join()
    torch.manual_seed(seed)
    plain = Net(seed).to(ranks.device)
    torch.manual_seed(seed + ranks.rank)  # the wrapper must replace these weights with rank 0's
    model = EasyDataParallel(Net(seed), shard=shard)
    oracle = make_optimizer(name, plain)
    optimizer = model.prepare_optimizer(make_optimizer(name, model), in_backward=in_backward, clip_norm=clip)
    schedules = [optim.lr_scheduler.CosineAnnealingLR(each, 8) for each in (oracle, optimizer)]

    def passes(step, rank):
        return 0 if step == 1 and rank == 1 else accumulate  # in one step a rank has no batch

    for step in range(5):
        if step == 2:
            for net in (plain, model):
                net.frozen.requires_grad_(True)
        if step == 3:
            optimizer.load_state_dict(copy.deepcopy(oracle.state_dict()))
        for rank in range(ranks.world_size):
            for micro in range(passes(step, rank)):
                (plain(*batch(step, rank, micro, ranks.device)) / ranks.world_size).backward()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), clip or float("inf"))
        oracle.step()
        oracle.zero_grad()

        for micro in range(passes(step, ranks.rank)):
            with model.no_sync(micro < accumulate - 1):
                model(*batch(step, ranks.rank, micro, ranks.device)).backward()
        if not passes(step, ranks.rank):
            model.sync_gradients()
        optimizer.step()
        optimizer.zero_grad()
        for schedule in schedules:
            schedule.step()

        torch.testing.assert_close(optimizer.grad_norm, norm, rtol=1e-4, atol=0)
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-5)
        ours, theirs = optimizer.state_dict(), oracle.state_dict()
        torch.testing.assert_close(ours["state"], theirs["state"], rtol=1e-4, atol=1e-5, check_device=False)
        assert ours["param_groups"] == theirs["param_groups"]

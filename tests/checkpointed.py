"""A loop of one's own on the generated model, stopped and resumed through a checkpoint. Runs inside a rank."""

import copy
import math
from unittest import mock

import torch
from torch import nn, optim

import easydp
from easydp.parallel import buckets
from easydp.parallel.ranks import join
from wrapper_parity import Net, batch, make_optimizer


def build(name, seed, shard="none", in_backward=False, clip=1.0, prepared=True, **options):
    torch.manual_seed(seed)
    model = easydp.EasyDataParallel(Net(seed), shard=shard, **options)
    optimizer = make_optimizer(name, model)
    if prepared:
        optimizer = model.prepare_optimizer(optimizer, in_backward=in_backward, clip_norm=clip)
    return {"model": model, "optimizer": optimizer, "schedule": optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)}


def train(state, steps):
    """Six micro-batches a step, on up to three ranks. Only steps 0 and 3 use the rare layers."""
    ranks, model = join(), state["model"]
    count = math.lcm(6, ranks.world_size)
    for step in steps:
        model.freeze(step < 1)
        own = range(ranks.rank, count, ranks.world_size)
        for index in own:
            with model.no_sync(index != own[-1]):
                (model(*batch(step, *divmod(index, 3), "cpu")) * ranks.world_size / count).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["schedule"].step()


def whole(state):
    saved = state["optimizer"].state_dict()
    tensors = {"model": dict(state["model"].state_dict()), "state": saved["state"]}
    tensors = easydp.nested.map_tensors(lambda t: easydp.parallel.rows.gathered(t, "cpu").cpu(), tensors)
    return copy.deepcopy({**tensors, "lr": [group["lr"] for group in saved["param_groups"]]})


def run(folder, name, seed, layout, stop):
    """Go on from `folder` up to step `stop`, and save. Returns the state as it was loaded, and at the end."""
    with mock.patch.object(buckets, "BUCKET_BYTES", 2048), easydp.Checkpoints(folder) as checkpoints:
        state = build(name, seed, **layout)
        with torch.no_grad():  # nothing may be left of the fresh weights
            for p in state["model"].parameters() if folder.exists() else ():
                nn.init.ones_(p)
        start = checkpoints.load(state)
        loaded = whole(state) if start else None
        train(state, range(start, stop))
        checkpoints.save(stop, state)
        result = whole(state)
        train(state, [stop])  # while it is being written
    return loaded, result

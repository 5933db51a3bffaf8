"""Choosing GPUs. Only torch.cuda's answers about the hardware are faked."""

import os
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import easydp
from easydp.errors import UsageError
from easydp.parallel.gpus import chosen_device, default_device
from easydp.parallel.ranks import Ranks, join, leave

UUIDS = [f"{start}-0000-4000-8000-00000000000{i}" for i, start in enumerate(["aa11bb22", "aa77cc00", "f00dbeef"])]
CPU = torch.device("cpu")


def cuda(index):
    return torch.device("cuda", index)


@contextmanager
def machine(cards, **environment):
    current = [0]
    with (
        mock.patch.dict(os.environ),
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: cards > 0,
            device_count=lambda: cards,
            get_device_properties=lambda i: SimpleNamespace(name=f"Card {i}", uuid=UUIDS[i]),
            current_device=lambda: current[0],
            set_device=lambda device: current.__setitem__(0, device.index),
        ),
    ):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update({name: str(value) for name, value in environment.items()})
        yield


def torchrun(rank, size, **more):
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    return {**names, "TORCHELASTIC_RUN_ID": "test", **more}


@pytest.fixture(autouse=True)
def forget_choice():
    yield
    leave()


@pytest.mark.parametrize(
    "gpus",
    [[2, 0], "2, 0", range(2, -1, -2), torch.tensor([2, 0]), ["cuda:2", cuda(0)], f"GPU-{UUIDS[2]},GPU-aa1", ["F0", 0]],
)
def test_each_local_rank_gets_its_entry(gpus):
    for local_rank, expected in enumerate([2, 0]):
        with machine(3, LOCAL_RANK=local_rank, LOCAL_WORLD_SIZE=2):
            assert chosen_device(gpus, rank=2 + local_rank, world_size=4) == cuda(expected)
        with machine(3):
            assert chosen_device(gpus, rank=local_rank, world_size=2) == cuda(expected)


@pytest.mark.parametrize(
    ("gpus", "message"),
    [
        ([0, 3], "3 is not the index or UUID"),
        ([-1, 0], "-1 is not"),
        ([0, 1.0], "1.0 is not"),
        ([0, True], "True is not"),
        ("0,", "'' is not"),
        ([0, "GPU-"], "'GPU-' is not"),
        (["GPU-aa", 2], r"starts the UUIDs of GPUs \[0, 1\]"),
        ([2, "GPU-f00d"], "names GPU 2 twice"),
        ([1], "too few for the 2 ranks"),
    ],
)
def test_every_rank_refuses_alike_before_a_group_is_made(gpus, message):
    texts = set()
    for rank in range(2):
        with machine(3, **torchrun(rank, 2)), pytest.raises(UsageError, match=message) as caught:
            join(gpus)
        texts.add(str(caught.value))
    (text,) = texts
    assert all(f"{i}: Card {i} (GPU-{uuid})" in text for i, uuid in enumerate(UUIDS))
    assert not dist.is_initialized()


def test_other_refusals():
    with machine(0, CUDA_VISIBLE_DEVICES=""), pytest.raises(UsageError, match=r"No GPU is visible \(CUDA_VISIBLE"):
        join([0])
    with machine(3):
        with pytest.raises(UsageError, match=r"gpus=\[2\] for that GPU, or gpus=\[0, 1\]"):
            join(2)
        with pytest.raises(UsageError, match="in rank order"):
            join({0, 1})
        with pytest.raises(UsageError, match=r"(?s)nproc=4 is above the 3 GPUs visible.*Card 2"):
            easydp.spawn(print, nproc=4)
        with pytest.raises(UsageError, match="names GPU 1 twice"):
            easydp.spawn(print, gpus=[1, 1])


def test_one_process_makes_no_group_and_keeps_its_choice():
    with machine(3):
        assert join() == Ranks(0, 1, cuda(0))
        with pytest.warns(UserWarning, match=r"only \[2\] will be used"):
            assert join([2, 1]).device == cuda(2)
        assert torch.cuda.current_device() == 2
        torch.cuda.set_device(cuda(0))
        assert join().device == cuda(2)
        assert join([]).device == join().device == CPU
    assert not dist.is_initialized()


def test_default_is_the_local_rank_and_never_a_shared_card():
    with machine(3, **torchrun(1, 2)):
        assert default_device(1, 2) == cuda(1)
    with machine(1, **torchrun(1, 2, CUDA_VISIBLE_DEVICES=5)):  # each rank is shown its own
        assert default_device(1, 2) == cuda(0)
    for cards in (1, 2):
        for rank in range(3):
            with machine(cards, **torchrun(rank, 3)), pytest.raises(UsageError, match="LOCAL_RANK=2 has no GPU"):
                join()


def test_fake_process_group():
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    assert join() == Ranks(1, 2, CPU, "fake")
    with machine(3):
        assert join([0, 2]) == join() == Ranks(1, 2, cuda(2), "fake")


def _on_gloo():
    with machine(3):
        assert (join().device, join().backend) == (CPU, "gloo")
        with pytest.raises(UsageError, match="too few"):
            join([0])
        with pytest.warns(UserWarning, match="uses gloo"):
            chosen = join([2, 1])
        assert join() == chosen
        assert chosen.backend != "gloo"  # which would send GPU tensors point to point
        assert join([]).backend == "gloo"
        return chosen.device


def test_gpus_on_a_gloo_group(ranks):
    assert ranks.run(2, _on_gloo) == [cuda(2), cuda(1)]


def _on_nccl(current, gpus):
    """A CPU build has no NCCL, so the group only claims it. What `join` sends goes over a real gloo group."""
    with machine(3), mock.patch.object(dist, "get_backend_config", lambda: "cuda:nccl"):
        torch.cuda.set_device(cuda(current[dist.get_rank()]))
        with pytest.raises(UsageError, match="cannot send cpu tensors"):
            join([])
        with pytest.warns(UserWarning, match="may go on using it") if gpus else nullcontext():
            first = join(gpus)
        assert first.backend == "nccl" and first.host_group is not None
        devices = [device.index for device in first.exchange(first.device)]
        assert join() == join(devices) == first
        with pytest.raises(UsageError, match=f"gives rank 1 cuda:.*already tied to cuda:{devices[1]}"):
            join([devices[0], 3 - sum(devices)])
        return devices


@pytest.mark.parametrize(
    ("current", "gpus", "expected"), [([0, 0], None, [0, 1]), ([2, 0], None, [2, 0]), ([0, 1], [1, 2], [1, 2])]
)
def test_gpus_on_an_nccl_group(ranks, current, gpus, expected):
    assert ranks.run(2, _on_nccl, current, gpus) == [expected, expected]

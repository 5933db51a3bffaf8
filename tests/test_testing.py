"""assert_same_as_single_process must pass on honest training, and fail on anything else."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import easydp
from easydp.errors import UsageError
from easydp.testing import assert_same_as_single_process


class Net(nn.Module):
    """Dropout, BatchNorm, a buffer that the output depends on, and tied, frozen and seldom used weights."""

    def __init__(self, bias=False):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8, bias=bias), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3))
        self.first, self.second, self.rare, self.head = (nn.Linear(8, n) for n in (8, 8, 8, 1))
        self.second.weight = self.first.weight
        self.head.bias.requires_grad_(False)
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x, rare=False):
        if self.training:
            self.centre.lerp_(x.mean(0), 0.5)
        x = self.second(self.first(self.body(x - self.centre)).tanh())
        return self.head(self.rare(x) if rare else x)


def batches(number=12):
    return [{"x": torch.randn(6, 4), "y": torch.randn(6, 1)} for _ in range(number)]


def loss(model, batch):
    target = batch.pop("y")
    return F.mse_loss(model(batch["x"]), target) * random.uniform(0.5, 1.5)


def branching_loss(model, batch):
    return F.mse_loss(model(batch["x"], rare=bool(batch["y"][0] > 0.5)), batch["y"])


def sgd(model, lr=0.05):
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9, weight_decay=0.01)


def two_optimizers(model):
    matrices, rest = ([p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False))
    return [torch.optim.SGD(matrices, lr=0.05), torch.optim.AdamW(rest)]


def _passes(optimizer, loss_fn, mode):
    torch.manual_seed(dist.get_rank())  # ranks that were already running may hold different models and batches
    model, data = Net(), batches()
    before, states = copy.deepcopy(model.state_dict()), (torch.get_rng_state(), random.getstate())
    result = assert_same_as_single_process(model, iter(data), loss_fn, optimizer, **mode)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(p.grad is None for p in model.parameters()) and all("y" in batch for batch in data)
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    return result


@pytest.mark.parametrize(
    ("size", "optimizer", "loss_fn", "mode"),
    [
        (2, sgd, branching_loss, {}),
        (2, torch.optim.AdamW, loss, {"shard": "optimizer", "in_backward": True}),
        (3, sgd, branching_loss, {"shard": "optimizer", "clip_norm": 0.1, "accumulation": 2}),
        (2, partial(torch.optim.Adam, lr=3e-3), loss, {"shard": "full", "clip_norm": 0.1, "accumulation": 2}),
        (2, two_optimizers, loss, {"shard": "optimizer", "clip_norm": 0.1}),
        (1, sgd, loss, {"in_backward": True, "world_size": 1}),
    ],
)
def test_it_passes_and_leaves_the_users_objects_alone(ranks, size, optimizer, loss_fn, mode):
    (result,) = set(ranks.run(size, _passes, optimizer, loss_fn, mode))
    assert (result.world_size, result.steps) == (size, 12 // size // mode.get("accumulation", 1))
    assert result.difference <= 1e-5 and result.movement > 1e-3


def test_it_starts_ranks_itself():
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="last 1 batch did not fill a step"):
        result = easydp.testing.assert_same_as_single_process(lambda: Net(), batches(5), loss, sgd, gpus=[])
    assert (result.world_size, result.steps) == (2, 2)


def _failure(case):
    torch.manual_seed(0)
    arguments = {"model": Net, "batches": batches(), "loss_fn": loss, "optimizer": sgd}
    with pytest.raises((AssertionError, UsageError)) as caught:
        assert_same_as_single_process(**{**arguments, **case})
    return caught.value


def weighted_by_rank(model, batch):
    return loss(model, batch) * (1 + dist.get_rank())


def doubled_when_wrapped(model, batch):
    return loss(model, batch) * (2 if isinstance(model, easydp.EasyDataParallel) else 1)


def nudges_rank_1(model, batch):
    if isinstance(model, easydp.EasyDataParallel) and dist.get_rank() == 1:
        model.head.bias.data.add_(1e-6)
    return loss(model, batch)


def nudges_statistics(model, batch):
    if isinstance(model, easydp.EasyDataParallel):
        model.body[1].running_mean.add_(0.01)
    return loss(model, batch)


def nan_when_wrapped(model, batch):
    if isinstance(model, easydp.EasyDataParallel):
        model.rare.bias.data[3] = torch.nan
    return loss(model, batch)


def nan_loss(model, batch):
    return loss(model, batch) * torch.nan


def steady_loss(model, batch):
    return F.mse_loss(model.eval()(batch["x"]), batch["y"])


def loss_per_row(model, batch):
    return model(batch["x"])


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (
            {"loss_fn": weighted_by_rank},
            AssertionError,
            r"step 1 of 6 on 2 ranks: \S+ differs .* by \d.\d\de-0\d at \[",
        ),
        ({"loss_fn": doubled_when_wrapped, "clip_norm": 0.01}, AssertionError, "step 1 .* gradient norm is"),
        ({"loss_fn": nudges_rank_1}, AssertionError, r"ranks 0 and 1 disagree on head\.bias"),
        ({"loss_fn": nudges_statistics}, AssertionError, r"body\.1\.running_mean differs .* by 9.00e-03"),
        ({"loss_fn": nan_when_wrapped}, AssertionError, r"rare\.bias differs .* at \[3\] \(nan"),
        ({"loss_fn": nan_loss}, AssertionError, "not finite in plain PyTorch"),
        ({"optimizer": partial(sgd, lr=1e-8)}, UsageError, "No weight moved"),
        ({"ignore": "*"}, UsageError, "No weight moved"),
        ({"accumulation": 7}, UsageError, "needs 14 batches .* there are 12"),
        ({"batches": batches(1) * 4, "loss_fn": steady_loss}, UsageError, "same gradients"),
        ({"loss_fn": loss_per_row}, UsageError, r"returned shape \(6, 1\)"),
    ],
)
def test_every_rank_reports_what_is_wrong(ranks, case, error, message):
    for found in ranks.run(2, _failure, case):
        with pytest.raises(error, match=message):
            raise found


def rounds_apart(model, batch):
    return loss(model, batch) * (1 + 3e-7 * isinstance(model, easydp.EasyDataParallel))


def _rounding_noise():
    """A bias in front of BatchNorm has no gradient but rounding, and Adam takes whole steps along it."""
    torch.manual_seed(0)
    check = partial(assert_same_as_single_process, partial(Net, bias=True), batches(), rounds_apart, torch.optim.AdamW)
    with pytest.raises(AssertionError, match=r"body\.0\.bias differs.*rounding noise"):
        check()
    check(ignore=["body.0.bias", "*.running_mean"])


def test_rounding_noise_is_explained_and_can_be_ignored(ranks):
    ranks.run(2, _rounding_noise)


def test_a_made_optimizer_is_refused():
    model = Net()
    with pytest.raises(UsageError, match="its own optimizer"):
        assert_same_as_single_process(model, batches(), loss, sgd(model))

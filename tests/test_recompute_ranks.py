"""Recomputing under the wrapper, on real ranks, against plain PyTorch in one process."""

import copy
import pickle
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import wrapper_parity
from easydp import EasyDataParallel
from easydp.memory import offload, replay
from easydp.memory.offload import moving_cpu_tensors
from easydp.memory.recompute import recompute, recomputed
from easydp.parallel import buckets
from easydp.parallel.ranks import join
from test_recompute import SETTINGS, STEPS, Block, Normed, Stack, counting_graphs, flat_mlp, tuned_bert
from wrapper_parity import MODES, assert_same_weights


def _generated_model(shard, in_backward, seed):
    policy, offloads = SETTINGS[seed % len(SETTINGS)]
    change = partial(recompute, policy=policy, blocks=wrapper_parity.Layer, offload=offloads)

    def wrap(net, **options):
        return change(EasyDataParallel(net, **options)) if seed % 2 else EasyDataParallel(change(net), **options)

    with (
        mock.patch.object(wrapper_parity, "EasyDataParallel", wrap),
        mock.patch.object(offload, "SMALLEST_BYTES", 1),
        moving_cpu_tensors(),
    ):
        wrapper_parity.matches_plain(shard, in_backward, None, 1 + seed % 2, "adamw", seed)


@pytest.mark.parametrize(("shard", "in_backward"), MODES)
def test_generated_models_train_as_in_plain_pytorch(ranks, shard, in_backward):
    ranks.run(2, _generated_model, shard, in_backward, seed=MODES.index((shard, in_backward)) + 1)


def assert_trains_as(model, plain, batch=None, steps=STEPS):
    """With dropout on, and updates in backward."""
    ranks = join()
    optimizer = model.prepare_optimizer(torch.optim.SGD(model.parameters(), lr=0.1), in_backward=True)
    oracle = torch.optim.SGD(plain.parameters(), lr=0.1)

    def loss(net, step, rank):
        torch.manual_seed(10 * step + rank)
        return net(batch(rank) if batch else torch.randn(32, 16, device=ranks.device)).tanh().square().mean()

    for step in range(steps):
        for rank in range(ranks.world_size):
            (loss(plain, step, rank) / ranks.world_size).backward()
        loss(model, step, ranks.rank).backward()
        for each in (oracle, optimizer):
            each.step()
            each.zero_grad()
    assert_same_weights(model, plain)


class Peeking(Stack):
    """The first block reads, without gradient, a weight that the head trains."""

    class First(Block):
        def forward(self, x):
            return super().forward(self.norm(x) @ self.peeked[0].weight.detach())

    def __init__(self, registered):
        super().__init__(route=(0, 1))
        self.h[0], self.head = self.First(), nn.Linear(16, 16)
        self.h[0].peeked = (nn.ModuleList if registered else list)([self.head])

    def forward(self, x):
        return self.head(super().forward(x))


def _peeking(shard, policy):
    for registered in (True, False):
        torch.manual_seed(0)
        plain = Peeking(registered)
        with mock.patch.object(buckets, "BUCKET_BYTES", 256):
            net = recompute(copy.deepcopy(plain), policy)
            model = EasyDataParallel(net, shard=shard, blocks=[Block] if shard == "full" else None)
            assert_trains_as(model, plain)


@pytest.mark.parametrize(("shard", "policy"), [("none", "selective"), ("optimizer", "full"), ("full", "full")])
def test_a_weight_is_not_updated_before_a_block_has_read_it_again(ranks, shard, policy):
    ranks.run(1 if shard == "none" else 2, _peeking, shard, policy)


def _updates_early():
    model = EasyDataParallel(recompute(Stack()))
    with mock.patch.object(buckets, "BUCKET_BYTES", 256):
        optimizer = model.prepare_optimizer(torch.optim.SGD(model.parameters(), lr=0.1), in_backward=True)
        x, last = torch.randn(4, 16, requires_grad=True), model.h[2].up.weight
        before, moved = last.detach().clone(), []
        x.register_hook(lambda _: moved.append(not torch.equal(last, before)))
        model(x).sum().backward()
        optimizer.step()
    assert moved == [True]


def test_other_weights_are_still_updated_during_backward(ranks):
    ranks.run(1, _updates_early)


def _other_units(policy):
    """What is gathered at once may be smaller or larger than what is recomputed."""
    for make, gathered, blocks in ((Stack, [nn.Linear], None), (Stack, None, "*.up"), (flat_mlp, None, None)):
        torch.manual_seed(0)
        plain = make()
        model = EasyDataParallel(copy.deepcopy(plain), shard="full", blocks=gathered)
        assert_trains_as(recompute(model, policy, blocks=blocks), plain)


def test_full_sharding_with_other_units(ranks):
    ranks.run(2, _other_units, "selective")


def _copies(shard):
    torch.manual_seed(0)
    plain = Stack()
    model = recompute(EasyDataParallel(copy.deepcopy(plain), shard=shard))
    twin, untrained = copy.deepcopy(model), copy.deepcopy(plain)
    with mock.patch.object(replay, "_run_block", wraps=replay._run_block) as passes:
        assert_trains_as(twin, plain, steps=1)
    assert passes.call_count == 6
    assert_same_weights(model, untrained)
    with warnings.catch_warnings(action="ignore"):
        loaded = pickle.loads(pickle.dumps(twin.unwrap() if shard == "full" else twin))
    assert recomputed(loaded) == recomputed(model) == {f"h.{i}": "full" for i in range(3)}
    assert_trains_as(EasyDataParallel(loaded, shard=shard), plain, steps=1)


@pytest.mark.parametrize("shard", ["optimizer", "full"])
def test_copies_of_the_wrapper_recompute_their_own_weights(ranks, shard):
    ranks.run(2, _copies, shard)


def _packed(shard, policy):
    from fast_parity import random_rows

    class Scaled(nn.Sequential):
        def forward(self, inputs):
            return self[0](inputs) / 100

    plain = Scaled(tuned_bert())
    model = EasyDataParallel(recompute(Scaled(tuned_bert()), policy, blocks="*.layer"), shard=shard)
    assert_trains_as(model, plain, lambda rank: plain[0].collate(random_rows(rank)))


@pytest.mark.parametrize(("shard", "policy"), [("optimizer", "full"), ("full", "selective")])
def test_the_padding_free_path(ranks, shard, policy):
    ranks.run(2, _packed, shard, policy)


def _compiled():
    torch.manual_seed(0)
    plain = Stack(Normed)
    for block in plain.h:
        block.norm = nn.Identity()
    net = recompute(copy.deepcopy(plain), "selective")
    with counting_graphs() as (backend, graphs):
        for block in net.h:
            block.compile(backend=backend)
        assert_trains_as(EasyDataParallel(net, shard="full"), plain, steps=2)
    assert any("checkpoint" in graph.code for graph in graphs)


def test_compiled_blocks_under_full_sharding(ranks):
    ranks.run(2, _compiled)

"""Whatever trains in one plain process trains the same through the wrapper."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from easydp import EasyDataParallel
from easydp.parallel import buckets
from easydp.parallel.ranks import join
from wrapper_parity import MODES, assert_same_weights

PLAIN = ("none", None)  # the default wrapper, and an optimizer that was not prepared
DEFAULT = [PLAIN, ("none", False)]
DEFERRED = [*DEFAULT, ("optimizer", False), ("full", False)]
BUCKETED = [PLAIN, *MODES[:4]]
EVERY = [PLAIN, ("full", None), *MODES]

sgd = partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.05)


def data(step, rank):
    return torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(10 * step + rank))


class Case(nn.Module):
    """A model, with how it is trained. `train_on` gets the wrapper, or the model itself in the plain run."""

    modes = EVERY
    optimizer = staticmethod(sgd)

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3))
        self.last = nn.Linear(8, 8)

    def forward(self, x, rank=0, step=0):
        return self.last(self.middle(self.first(x), rank, step))

    def middle(self, x, rank, step):
        for block in self.blocks:
            x = block(x)
        return x

    @staticmethod
    def train_on(model, x, rank, step, weight):
        (model(x, rank, step).square().mean() * weight).backward()

    @staticmethod
    def between_steps(model, step):
        pass


class Reentrant(Case):
    """The first gradient comes from a nested backward pass."""

    def forward(self, x, rank=0, step=0):
        x = self.first(x)
        for block in (*self.blocks, self.last):
            x = checkpoint(block, x, use_reentrant=True)
        return x


class Checkpointed(Case):
    def middle(self, x, rank, step):
        return checkpoint(super().middle, x, rank, step, use_reentrant=False)


class WholeModelReentrant(Case):
    @staticmethod
    def train_on(model, x, rank, step, weight):
        (checkpoint(model, x.requires_grad_(), use_reentrant=True).square().mean() * weight).backward()


class SharedAndReentrant(Case):
    modes = DEFERRED

    def middle(self, x, rank, step):
        for block in (*self.blocks, self.blocks[0]):
            x = checkpoint(block, x, use_reentrant=True)
        return self.last(x)


class SharedAndReentrantOnOneRank(Case):
    modes = DEFERRED[:3]

    def middle(self, x, rank, step):
        x = super().middle(x, rank, step)
        return checkpoint(self.last, x, use_reentrant=True) if rank == 1 else x


class DetachedUse(Case):
    """Backward needs the last layer's weight long after it has that weight's gradient."""

    def middle(self, x, rank, step):
        return super().middle(x @ (self.last.weight.detach() if step % 2 else self.last.weight.data), rank, step)


class TiedAcrossBlocks(Case):
    def __init__(self):
        super().__init__()
        self.blocks[2][0].weight = self.blocks[0][0].weight


class ViewsChangedInPlace(Case):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

    def forward(self, x, rank=0, step=0):
        return super().forward(x).mul_(2)

    def middle(self, x, rank, step):
        for block in self.blocks:
            x = block(x).relu_()
        return x


class TwoForwards(Case):
    @staticmethod
    def train_on(model, x, rank, step, weight):
        ((model(x) * model(x.flip(0))).mean() * weight).backward()


class EvaluatedInBetween(Case):
    @staticmethod
    def train_on(model, x, rank, step, weight):
        with torch.inference_mode():
            model(x)
        loss = model(x).square().mean() * weight
        with torch.no_grad():
            model(x)
        loss.backward()


class TwoBackwards(Case):
    modes = DEFERRED

    @staticmethod
    def train_on(model, x, rank, step, weight):
        y = model(x) * weight
        y.mean().backward(retain_graph=True)
        y.abs().mean().backward()


class GradientPenalty(Case):
    modes = BUCKETED

    @staticmethod
    def train_on(model, x, rank, step, weight):
        y = model(x.requires_grad_()).square().mean()
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        ((y + slope.square().sum()) * weight).backward()


class OtherEntries(Case):
    """Neither the wrapper's forward nor the model's is called."""

    def encode(self, x):
        return self.middle(self.first(x), 0, 0)

    @staticmethod
    def train_on(model, x, rank, step, weight):
        (model.last(model.encode(x)).square().mean() * weight).backward()


class OneRankUsesNothing(Case):
    modes = BUCKETED

    def forward(self, x, rank=0, step=0):
        return x.requires_grad_() * 2 if (rank + step) % 2 else super().forward(x)


class PenaltyOnWeights(Case):
    modes = BUCKETED

    @staticmethod
    def train_on(model, x, rank, step, weight):
        ((model(x).mean() + 0.1 * sum(p.square().sum() for p in model.parameters())) * weight).backward()


class MixedDtypes(Case):
    def __init__(self):
        super().__init__()
        self.last.double()
        self.turn = nn.Parameter(torch.randn(8, dtype=torch.complex64))
        self.empty = nn.Parameter(torch.empty(0))
        self.counts = nn.Parameter(torch.arange(8, dtype=torch.int16), requires_grad=False)

    def forward(self, x, rank=0, step=0):
        x = (self.middle(self.first(x), rank, step) * self.turn).abs() + self.counts / 8 + self.empty.sum()
        return self.last(x.double())

    modes = (PLAIN, *MODES)


class ParentAndChildWeights(Case):
    """FSDP2 sets a block's gradients in another order than `parameters()` lists them in."""

    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block[0] = nn.utils.parametrizations.weight_norm(block[0])


class Recurrent(Case):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(8, 8)
        self.first = nn.utils.parametrizations.weight_norm(self.first)

    def middle(self, x, rank, step):
        return self.rnn(x)[0]


class SparseTable(Case):
    optimizer = staticmethod(partial(optim.SGD, lr=0.1))

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 8, sparse=True)

    def middle(self, x, rank, step):
        if step != 2 and (rank, step) != (0, 1):
            x = x + self.look_up(torch.tensor([step, rank, 7, 7][: 3 + rank % 2])).sum(0)
        return super().middle(x, rank, step)

    def look_up(self, ids):
        return self.table(ids)


class SparseByFunction(SparseTable):
    def __init__(self):
        super().__init__()
        self.table.sparse = False

    def look_up(self, ids):
        return F.embedding(ids, self.table.weight, sparse=True)


class SparseAdamBesideAdam(SparseTable):
    modes = BUCKETED

    @staticmethod
    def optimizer(params):
        *rest, table = params
        return [optim.SparseAdam([table], lr=0.1), optim.Adam(rest, lr=0.01, eps=1e-4)]


class DataAssigned(Case):
    modes = BUCKETED

    @staticmethod
    def between_steps(model, step):
        for p in list(model.parameters())[1::2]:
            p.data = p.data.clamp(-0.2, 0.2)


class FrozenLater(Case):
    @staticmethod
    def between_steps(model, step):
        model.blocks[1].requires_grad_(step != 1)
        model.last.requires_grad_(step != 1)


class Compiled(Case):
    def __init__(self):
        super().__init__()
        torch.compiler.reset()


CASES = Case.__subclasses__() + SparseTable.__subclasses__()
CASES.remove(Compiled)


def as_list(value):
    return value if isinstance(value, list) else [value]


def _train_both(case, shard, in_backward, adapt=lambda model: model):
    ranks = join()
    torch.manual_seed(0)
    plain = case()
    model = EasyDataParallel(copy.deepcopy(plain), shard=shard)
    oracles, optimizers = (as_list(case.optimizer(net.parameters())) for net in (plain, model))
    if in_backward is not None:
        optimizers = [model.prepare_optimizer(each, in_backward=in_backward) for each in optimizers]
    called, start = adapt(model), copy.deepcopy(plain.last.weight)
    for step in range(4):
        for rank in range(ranks.world_size):
            case.train_on(plain, data(step, rank), rank, step, 1 / ranks.world_size)
        case.train_on(called, data(step, ranks.rank), ranks.rank, step, 1)
        for each in (*oracles, *optimizers):
            each.step()
            each.zero_grad()
        for net in (plain, model):
            case.between_steps(net, step)
    assert not torch.equal(plain.last.weight, start)
    assert_same_weights(called if called is model else model, plain)


def _in_its_modes(case):
    with mock.patch.object(buckets, "BUCKET_BYTES", 300):
        for mode in case.modes:
            try:
                _train_both(case, *mode)
            except Exception as error:
                raise AssertionError(f"shard, in_backward = {mode}") from error


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_it_trains_as_in_one_process(ranks, case, world_size):
    ranks.run(world_size, _in_its_modes, case, timeout=60)


@pytest.mark.parametrize("case", [SparseAdamBesideAdam, SharedAndReentrantOnOneRank, OneRankUsesNothing])
def test_what_is_sent_late_on_three_ranks(ranks, case):
    ranks.run(3, _in_its_modes, case, timeout=60)


def _compiled(shard, where):
    def blocks(model):
        for block in model.blocks:
            block.compile(backend="aot_eager")
        return model

    whole = partial(torch.compile, backend="aot_eager", fullgraph=shard != "full")
    with mock.patch.object(buckets, "BUCKET_BYTES", 300):
        _train_both(Compiled, shard, True, blocks if where == "blocks" else whole)


@pytest.mark.parametrize("where", ["blocks", "wrapper"])
@pytest.mark.parametrize("shard", ["none", "optimizer", "full"])
def test_stepping_in_backward_under_compile(ranks, shard, where):
    ranks.run(2, _compiled, shard, where)


def _second_order():
    ranks = join()
    torch.manual_seed(0)
    plain = Case()
    model = EasyDataParallel(copy.deepcopy(plain))
    losses = {
        plain: sum(plain(data(0, rank)).square().mean() for rank in range(ranks.world_size)) / ranks.world_size,
        model: model(data(0, ranks.rank)).square().mean(),
    }
    for net, loss in losses.items():
        loss.backward(create_graph=True)
        size = sum(p.grad.square().sum() for p in net.parameters())
        net.zero_grad()
        size.backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


def test_backward_through_the_averaged_gradient(ranks):
    ranks.run(2, _second_order)


def _two_models(shards):
    """One backward pass goes through both, and on one rank it leaves a layer of the later one unused."""
    ranks = join()
    torch.manual_seed(0)
    plain = [Case(), Case()]
    with mock.patch.object(buckets, "BUCKET_BYTES", 300):
        wrapped = [EasyDataParallel(copy.deepcopy(net), shard=shard) for net, shard in zip(plain, shards, strict=True)]
        optimizers = [model.prepare_optimizer(sgd(model.parameters()), in_backward=True) for model in wrapped]
        optimizers += [sgd(net.parameters()) for net in plain]

        def loss(nets, step, rank):
            hidden = nets[0](data(step, rank))
            return (nets[1](hidden) if rank else nets[1].middle(nets[1].first(hidden), 0, 0)).square().mean()

        for step in range(3):
            sum(loss(plain, step, rank) / ranks.world_size for rank in range(ranks.world_size)).backward()
            loss(wrapped, step, ranks.rank).backward()
            for each in optimizers:
                each.step()
                each.zero_grad()
    for pair in zip(wrapped, plain, strict=True):
        assert_same_weights(*pair)


@pytest.mark.parametrize("shards", [("none", "none"), ("optimizer", "optimizer"), ("full", "optimizer")])
def test_two_wrapped_models_in_one_backward_pass(ranks, shards):
    ranks.run(2, _two_models, shards, timeout=60)


def _new_head(shard):
    ranks = join()
    torch.manual_seed(0)
    plain = Case()
    model = EasyDataParallel(copy.deepcopy(plain), shard=shard)
    oracle, optimizer = sgd(plain.parameters()), model.prepare_optimizer(sgd(model.parameters()), in_backward=True)
    for step in range(4):
        if step == 2:
            for net, each, seed in ((plain, oracle, 0), (model, optimizer, ranks.rank)):
                torch.manual_seed(seed)
                net.last = nn.Linear(8, 2)
                each.add_param_group({"params": net.last.parameters()})
        for rank in range(ranks.world_size):
            Case.train_on(plain, data(step, rank), rank, step, 1 / ranks.world_size)
        Case.train_on(model, data(step, ranks.rank), ranks.rank, step, 1)
        for each in (oracle, optimizer):
            each.step()
            each.zero_grad()
    assert_same_weights(model, plain)


@pytest.mark.parametrize("shard", ["none", "optimizer", "full"])
def test_a_head_that_is_replaced_during_training(ranks, shard):
    ranks.run(2, _new_head, shard)


def _lora(shard, in_backward):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    ranks = join()
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2
    )
    plain = get_peft_model(LlamaForCausalLM(config), LoraConfig(r=2, task_type="CAUSAL_LM"))
    plain.gradient_checkpointing_enable({"use_reentrant": in_backward})
    plain.enable_input_require_grads()
    model = EasyDataParallel(copy.deepcopy(plain.train()), shard=shard)
    oracle = optim.AdamW(plain.parameters(), lr=0.01, eps=1e-4)
    optimizer = model.prepare_optimizer(optim.AdamW(model.parameters(), lr=0.01, eps=1e-4), in_backward=in_backward)
    for step in range(3):
        ids = [(data(step, rank)[0] * 5).long() % 32 for rank in range(ranks.world_size)]
        sum(plain(each, labels=each).loss / ranks.world_size for each in ids).backward()
        model(ids[ranks.rank], labels=ids[ranks.rank]).loss.backward()
        for each in (oracle, optimizer):
            each.step()
            each.zero_grad()
    assert all(p.any() for name, p in plain.named_parameters() if "lora_B" in name)
    assert_same_weights(model, plain)
    found, expected = (net.eval().generate(input_ids=ids[0], max_new_tokens=3) for net in (model, plain))
    assert torch.equal(found, expected)


@pytest.mark.parametrize(("shard", "in_backward"), MODES)
def test_peft_lora_adapters(ranks, shard, in_backward):
    ranks.run(2, _lora, shard, in_backward)

import gc
import random
import weakref
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn, optim

from easydp import EasyDataParallel
from easydp.errors import UsageError
from easydp.parallel import buckets
from easydp.parallel.ranks import join
from wrapper_parity import MODES, OPTIMIZERS, assert_same_weights, matches_plain


def _every_optimizer(shard, in_backward, clip):
    for seed, (name, accumulate) in enumerate(product(OPTIMIZERS, (1, 2))):
        # Sharded and clipped, in_backward changes nothing. Its two cases share the runs, and each has every optimizer.
        if shard != "none" and clip is not None and (seed // 2 + accumulate) % 2 == in_backward:
            continue
        try:
            matches_plain(shard, in_backward, clip, accumulate, name, seed)
        except AssertionError as error:
            raise AssertionError(f"{name}, {accumulate} passes a step") from error


@pytest.mark.parametrize("clip", [None, 0.5])
@pytest.mark.parametrize(("shard", "in_backward"), MODES)
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_training_equals_plain_pytorch(ranks, world_size, shard, in_backward, clip):
    ranks.run(world_size, _every_optimizer, shard, in_backward, clip)


@pytest.mark.parametrize("seed", range(18))
def test_generated_models_with_collectives_that_complete_only_when_waited_for(ranks, seed):
    draw = random.Random(seed)
    settings = *MODES[seed % 6], draw.choice([None, 0.3]), draw.randint(1, 3), draw.choice(list(OPTIMIZERS))
    ranks.run(draw.randint(2, 3), matches_plain, *settings, seed=seed + 20, late=True)


def stack(layers=8, width=64):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))


def prepared(shard="optimizer", kind=optim.AdamW, **options):
    model = EasyDataParallel(stack(), shard=shard)
    return model, model.prepare_optimizer(kind(model.parameters(), lr=0.01), **options)


def _averaged_grad():
    model = EasyDataParallel(nn.Linear(3, 1))
    model(torch.full((3,), join().rank + 1.0)).backward()
    return model.weight.grad.tolist()


def test_grad_holds_the_average_when_backward_returns(ranks):
    assert ranks.run(3, _averaged_grad) == [[[2.0, 2.0, 2.0]]] * 3


def _seen_when_backward_reaches_the_first_layer(clip):
    with mock.patch.object(buckets, "BUCKET_BYTES", 64 * 65 * 4):
        model, optimizer = prepared(in_backward=True, clip_norm=clip)
        before, seen = model.module[-1].weight.clone(), {}
        x = torch.randn(4, 64, requires_grad=True)
        x.register_hook(
            lambda _: seen.update(
                live=sum(p.grad is not None for p in model.parameters()),
                updated=not torch.equal(before, model.module[-1].weight),
            )
        )
        model(x).sum().backward()
        optimizer.step()
    state = sum(state["exp_avg"].numel() for state in optimizer.state.values())
    return seen, state / sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("clip", [None, 1.0])
def test_gradients_are_freed_during_backward_and_state_is_split(ranks, clip):
    for seen, share in ranks.run(2, _seen_when_backward_reaches_the_first_layer, clip):
        assert seen["live"] <= 2
        assert seen["updated"] == (clip is None)
        assert share == pytest.approx(0.5, abs=0.01)


def _live_gradients_with_an_unused_layer():
    with mock.patch.object(buckets, "BUCKET_BYTES", 64 * 65 * 4):
        model, optimizer = prepared(in_backward=True)
        x, live = torch.randn(4, 64, requires_grad=True), []
        x.register_hook(lambda _: live.append(sum(p.grad is not None for p in model.parameters())))
        for _ in range(3):
            model.module[:-1](x).sum().backward()
            optimizer.step()
    return live


def test_an_unused_layer_holds_up_the_other_buckets_only_once(ranks):
    for first, *later in ranks.run(2, _live_gradients_with_an_unused_layer):
        assert first >= 12
        assert max(later) <= 2


def _poisoned_step(shard, in_backward, clip, name):
    model = EasyDataParallel(stack(), shard=shard)
    optimizer = model.prepare_optimizer(OPTIMIZERS[name](model.parameters()), in_backward=in_backward, clip_norm=clip)
    for poisoned in (True, False, True):
        before = nn.utils.parameters_to_vector(model.state_dict().values())
        loss = model(torch.ones(2, 64)).sum()
        (loss * (torch.nan if poisoned and join().rank == 1 else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        after = nn.utils.parameters_to_vector(model.state_dict().values())
        assert after.isfinite().all()
        assert torch.equal(before, after) == poisoned
        assert optimizer.grad_norm.isfinite() != poisoned


@pytest.mark.parametrize("name", ["adamw", "sgd", "rmsprop", "muon"])
@pytest.mark.parametrize("clip", [None, 1.0])
@pytest.mark.parametrize(("shard", "in_backward"), MODES)
def test_a_nan_on_one_rank_reaches_no_weight(ranks, shard, in_backward, clip, name):
    ranks.run(2, _poisoned_step, shard, in_backward, clip, name)


def _scaled_training(shard, in_backward):
    plain, scalers = stack(), [torch.amp.GradScaler("cpu", growth_interval=2) for _ in range(2)]
    oracle = optim.SGD(plain.parameters(), lr=0.01)
    model, optimizer = prepared(shard, optim.SGD, in_backward=in_backward, clip_norm=0.5, scaler=scalers[1])
    for factor in (1, 1e38, 1, 1, 1):
        for net, scaler in zip((plain, model), scalers, strict=True):
            scaler.scale(net(torch.ones(2, 64)).sum() * factor).backward()
        scalers[0].unscale_(oracle)
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        for scaler, each in zip(scalers, (oracle, optimizer), strict=True):
            scaler.step(each)
            scaler.update()
            each.zero_grad()
        assert scalers[1].get_scale() == scalers[0].get_scale()
    assert_same_weights(model, plain)


@pytest.mark.parametrize(("shard", "in_backward"), MODES)
def test_loss_scaling_equals_plain_pytorch(ranks, shard, in_backward):
    ranks.run(2, _scaled_training, shard, in_backward)


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(3000, 2000))

    def forward(self, x):
        return (self.weight * x).sum()


def _norm_of_a_large_gradient():
    gradient = torch.randn(3000, 2000, generator=torch.Generator().manual_seed(0)) ** 5
    norms = []
    for shard, in_backward in MODES:
        model = EasyDataParallel(Weighted(), shard=shard)
        optimizer = model.prepare_optimizer(optim.SGD(model.parameters()), in_backward=in_backward)
        model(gradient).backward()
        optimizer.step()
        norms.append(optimizer.grad_norm.item())
    assert norms == pytest.approx([gradient.double().norm().item()] * len(MODES), rel=2e-6)


def test_the_norm_is_accurate_however_the_gradient_is_cut(ranks):
    ranks.run(2, _norm_of_a_large_gradient)


def _different_models():
    with pytest.raises(UsageError, match=r"rank 0 has weight \(4, 3\).*rank 1 has weight \(5, 3\)"):
        EasyDataParallel(nn.Linear(3, 4 + join().rank))


def test_ranks_with_different_models_are_told_which_parameter(ranks):
    ranks.run(2, _different_models)


def _misuse():
    x = torch.ones(2, 64)
    model, optimizer = prepared(in_backward=True)
    model(x).sum().backward()
    with pytest.raises(RuntimeError, match=r"twice.*no_sync"):
        model(x).sum().backward()

    model, optimizer = prepared(in_backward=True)
    with model.no_sync():
        model(x).sum().backward()
    with pytest.raises(RuntimeError, match="run the last one outside"):
        optimizer.step()

    model = EasyDataParallel(stack())
    original = optim.AdamW(model.parameters())
    model.prepare_optimizer(original, in_backward=True)
    with pytest.raises(RuntimeError, match="the one that prepare_optimizer returned"):
        original.step()
    with pytest.raises(UsageError, match="LBFGS re-runs the model"):
        prepared(kind=optim.LBFGS)
    with pytest.raises(UsageError, match="Did you mean optimizer"):
        EasyDataParallel(stack(), shard="optimiser")


def test_misuse_is_an_error_that_says_what_to_do(ranks):
    ranks.run(1, _misuse)


def _step_after_a_failed_backward():
    def fail(_):
        raise MemoryError

    model, optimizer = prepared(kind=optim.SGD, in_backward=True, clip_norm=1e9)
    plain, x = stack(), torch.ones(2, 64, requires_grad=True)
    with x.register_hook(fail), pytest.raises(MemoryError):
        model(x).sum().backward()
    optimizer.zero_grad()
    for net, each in ((model, optimizer), (plain, optim.SGD(plain.parameters(), lr=0.01))):
        net(x).sum().backward()
        each.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_training_goes_on_after_an_error_in_backward(ranks):
    ranks.run(2, _step_after_a_failed_backward)


def _freed_without_the_collector():
    model, optimizer = prepared(in_backward=True)
    model(torch.ones(2, 64)).sum().backward()
    optimizer.step()
    weight = weakref.ref(model.module[0].weight)
    gc.disable()
    try:
        del model, optimizer
        return weight() is None
    finally:
        gc.enable()


def test_deleting_the_wrapper_frees_the_model(ranks):
    assert ranks.run(2, _freed_without_the_collector) == [True, True]


def _run_example(source):
    names = {}
    exec(source, names)
    return names["model"].weight.tolist(), names["optimizer"].grad_norm.item()


def test_the_manuals_example_runs(ranks):
    page = (Path(__file__).parents[1] / "docs" / "wrapper.md").read_text()
    first, second = ranks.run(2, _run_example, page.split("```python")[1].split("```")[0])
    assert first == second
    assert first[1] > 0

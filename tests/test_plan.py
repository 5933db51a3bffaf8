"""`easydp.plan_memory` against what real ranks allocate, and for hardware that is not here."""

import copy
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers import BertConfig, BertForMaskedLM, GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import easydp
from benchmarks.memory.allocator import allocator_peak
from easydp.errors import UsageError
from easydp.memory.hardware import resident_bytes
from easydp.memory.plan import Layout, Plan
from easydp.memory.trace import count_blocks

GIB = 2**30


def language_model(name):
    torch.manual_seed(0)
    if name == "bert":
        sizes = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 512}
        return BertForMaskedLM(BertConfig(vocab_size=1000, num_hidden_layers=2, **sizes))
    return GPT2LMHeadModel(GPT2Config(vocab_size=1001, n_embd=128, n_layer=2, n_head=4, n_positions=128))


def text(rows, length=96):
    ids = torch.ones(rows, length, dtype=torch.long)
    return {"input_ids": ids, "labels": ids}


def mlp(width=64, depth=4):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout()) for _ in range(depth)))


def measured_peak(name, shard, policy, in_backward, passes):
    with allocator_peak() as peak:
        model = easydp.EasyDataParallel(easydp.recompute(language_model(name), policy), shard=shard)
        optimizer = model.prepare_optimizer(torch.optim.AdamW(model.parameters()), in_backward=in_backward)
        for _ in range(2):
            for left in reversed(range(passes)):
                with model.no_sync(left > 0):
                    model(**text(4)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return peak.bytes


LAYOUTS = [
    (("bert", "gpt2")[i % 2], shard, policy, i % 4 < 2, (1, 2, 4)[(i + i // 3) % 3])
    for i, (shard, policy) in enumerate(product(("none", "optimizer", "full"), ("none", "selective", "full")))
]


@pytest.mark.parametrize(("name", "shard", "policy", "in_backward", "passes"), LAYOUTS)
def test_tensor_bytes_are_within_5_percent_of_real_ranks(ranks, name, shard, policy, in_backward, passes):
    measured = max(ranks.run(2, measured_peak, name, shard, policy, in_backward, passes))
    plan = easydp.plan_memory(
        language_model(name), text, device="cpu", ranks=2, batch_size=8 * passes, micro_batch_size=4,
        shard=shard, recompute=policy, in_backward=in_backward,
    )  # fmt: skip
    assert plan.passes == passes
    assert plan.tensor_bytes == pytest.approx(measured, rel=0.05)


def test_parts_flops_and_traffic_are_the_known_ones():
    model, batch = mlp(256), torch.randn(32, 256)
    weights = sum(p.nbytes for p in model.parameters())
    with FlopCounterMode(display=False) as counter:
        copy.deepcopy(model)(batch).sum().backward()

    plain = easydp.plan_memory(model, batch, device="cuda", ranks=4)
    assert plain.at_peak["weights"] == weights
    assert plain.at_peak["optimizer_state"] == pytest.approx(2 * weights, rel=0.01)
    assert plain.flops == counter.get_total_flops()
    assert plain.sent_bytes == pytest.approx(2 * weights * 3 / 4, rel=0.01)
    assert plain.peak_memory_bytes == sum(plain.at_peak.values()) + plain.overhead_bytes

    five = easydp.plan_memory(
        model, lambda rows: torch.randn(rows, 256), device="cuda", ranks=4, batch_size=640, micro_batch_size=32,
        shard="optimizer",
    )  # fmt: skip
    assert five.at_peak["optimizer_state"] == pytest.approx(2 * weights / 4, rel=0.02)
    assert (five.flops, five.sent_bytes) == (5 * plain.flops, pytest.approx(plain.sent_bytes, rel=0.01))

    sgd = easydp.plan_memory(model, batch, optimizer=torch.optim.SGD, device="cpu")
    assert sgd.most["optimizer_state"] < weights / 100
    assert sgd.sent_bytes == 0


def test_a_7b_model_is_planned_for_64_gpus_in_little_memory():
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig())
    count, before = sum(p.numel() for p in model.parameters()), resident_bytes("VmHWM")
    plan = easydp.plan_memory(
        model, text(1, 4096), device="cuda", ranks=64, budget="80GiB", shard="full", recompute="full", precision="bf16"
    )
    assert resident_bytes("VmHWM") - before < GIB / 2
    assert plan.fits
    assert plan.at_peak["weights"] == pytest.approx(4 * count / 64, rel=0.01)
    assert plan.at_peak["optimizer_state"] == pytest.approx(8 * count / 64, rel=0.01)
    assert plan.flops == pytest.approx(8 * count * 4096, rel=0.15)
    # Autocast's half-precision copies of the weights must not pile up: they alone would be 12.5 GiB.
    assert plan.most["activations"] < 5 * GIB


def test_a_gpu_plan_has_fused_attention_and_can_offload():
    def plan(length, device, **settings):
        return easydp.plan_memory(language_model("bert"), text(2, length), device=device, **settings)

    gpu, longer = plan(256, "cuda", precision="bf16"), plan(512, "cuda", precision="bf16")
    assert longer.most["activations"] < 2 * gpu.most["activations"]
    assert plan(512, "cpu").most["activations"] > 2.5 * plan(256, "cpu").most["activations"]
    offloaded = plan(512, "cuda", precision="bf16", offload=True)
    assert offloaded.host_bytes > longer.most["activations"] / 4
    assert offloaded.most["activations"] < longer.most["activations"] - offloaded.host_bytes / 2


def test_planning_leaves_everything_as_it_was():
    model = nn.Sequential(mlp(), nn.BatchNorm1d(64)).eval()
    batch = torch.randn(8, 64)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    plan = easydp.plan_memory(model, batch, device="cuda", ranks=2, shard="full", recompute="full", precision="fp16")
    assert plan.recomputed_blocks == 4
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert not dist.is_initialized() and not model.training
    assert all(p.grad is None for p in model.parameters())
    with torch.autocast("cpu", torch.bfloat16):  # CUDA's rules would make this fp32
        assert torch.ones(2, dtype=torch.bfloat16).exp().dtype == torch.bfloat16


def test_recomputation_that_the_model_has_is_planned_and_kept():
    batch = torch.randn(256, 64)
    asked = easydp.plan_memory(mlp(), batch, device="cpu", recompute="full", recompute_fraction=0.5)
    had = easydp.plan_memory(easydp.recompute(mlp(), fraction=0.5), batch, device="cpu", budget="8GiB")
    assert (had.recomputed_blocks, had.at_peak) == (2, asked.at_peak)


def plan_among_ranks():
    return easydp.plan_memory(mlp(), torch.randn(8, 64), device="cuda", ranks=8, shard="optimizer").at_peak


def test_a_rank_can_plan_without_losing_its_group(ranks):
    assert ranks.run(1, plan_among_ranks) == [plan_among_ranks()]


class Selecting(nn.Linear):
    def forward(self, x, keep=None):
        y = super().forward(x)
        if y.isnan().any():
            raise FloatingPointError
        return y[y[:, 0] > 0 if keep is None else keep].exp()


def test_shapes_may_follow_from_the_batch_but_not_from_the_weights():
    model, x = Selecting(64, 64), torch.randn(512, 64)
    few, many = (
        easydp.plan_memory(model, {"x": x, "keep": torch.arange(512) < kept}, device="cpu") for kept in (8, 512)
    )
    assert many.most["activations"] > few.most["activations"] + 504 * 64 * 4 / 2
    assert "test_plan.py" in few.notes[0] and "a fixed one" in few.notes[0]
    with pytest.raises(UsageError, match=r"(?s)test_plan\.py.*y\[y\[:, 0\] > 0.*depends on the weights' values"):
        easydp.plan_memory(model, x, device="cpu")
    assert not dist.is_initialized()


def test_the_users_own_weights_are_out_of_reach_and_other_models_count():
    model, teacher, batch = mlp(), mlp(depth=8), torch.randn(8, 64)
    before = copy.deepcopy((model.state_dict(), teacher.state_dict()))
    with pytest.raises(UsageError, match="reached the model itself"):
        easydp.plan_memory(model, batch, loss=lambda _, x: model(x).sum())
    with pytest.raises(UsageError, match="must use the parameters that it is given"):
        easydp.plan_memory(model, batch, optimizer=lambda _: torch.optim.AdamW(model.parameters()))
    with torch.no_grad():
        plan = easydp.plan_memory(model, batch, lambda net, x: (net(x) - teacher(x)).sum(), device="cpu")
    weights = [*model.parameters(), *teacher.parameters()]
    assert plan.at_peak["weights"] == sum(p.nbytes for p in weights)
    assert all(p.grad is None for p in weights)
    torch.testing.assert_close((model.state_dict(), teacher.state_dict()), before, rtol=0, atol=0)


def test_an_lstms_workspace_counts():
    model, batch = nn.LSTM(64, 128, num_layers=2), torch.randn(100, 32, 64)
    plan = easydp.plan_memory(model, batch, lambda net, x: net(x)[0].sum(), device="cpu")
    with allocator_peak() as peak:
        output = model(batch)
    assert output[0].requires_grad
    assert plan.most["activations"] == pytest.approx(peak.bytes, rel=0.15)
    assert plan.flops == pytest.approx(6 * 3200 * sum(p.numel() for p in model.parameters()), rel=0.02)


def test_a_gpu_plan_has_the_temporaries_of_list_wise_optimizers():
    model = nn.Sequential(mlp(), nn.SyncBatchNorm(64))
    default, listed = (
        easydp.plan_memory(
            model, torch.randn(2, 64), optimizer=partial(torch.optim.RMSprop, foreach=each), device="cuda"
        )
        for each in (None, True)
    )
    assert default.most == listed.most


class Dropping(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = x if torch.rand([]) < 0.9 else layer(x)
        return x


def test_no_layer_is_dropped_and_no_file_is_damaged(tmp_path):
    batch = torch.randn(8, 64)
    assert easydp.plan_memory(Dropping(*mlp()), batch).flops == easydp.plan_memory(mlp(), batch).flops
    with pytest.raises(UsageError, match="no values to save"):
        easydp.plan_memory(mlp(), batch, lambda net, _: torch.save(net.state_dict(), tmp_path / "weights.pt"))
    assert not (tmp_path / "weights.pt").exists()
    with pytest.raises(UsageError, match="sparse=False"):
        easydp.plan_memory(nn.Embedding(9, 4, sparse=True), torch.arange(3))


def test_a_budget_leaves_the_models_own_checkpointing_alone():
    model = language_model("bert")
    for layer in model.bert.encoder.layer:
        layer.gradient_checkpointing = True
    assert count_blocks(model, None, Layout(None, "none", "none", 1.0, False, False)) == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "gpu"}, "device='gpu' is not one of"),
        ({"ranks": 0}, "ranks=0 must be"),
        ({"budget": 80}, "budget=80 is not an amount"),
        ({"shard": "ful"}, "Did you mean full"),
        ({"recompute": "some"}, "recompute='some' is not one of"),
        ({"batch_size": 8}, "a function that makes a micro-batch"),
        ({"optimizer": torch.optim.SGD(mlp().parameters())}, "makes one from the parameters"),
        ({"loss": lambda model, batch: model(batch[:, :3]).sum()}, "failed while it was traced"),
    ],
)
def test_bad_arguments_are_named(settings, message):
    with pytest.raises(UsageError, match=message):
        easydp.plan_memory(mlp(), torch.randn(8, 64), **settings)


def test_a_saved_plan_loads_and_a_damaged_one_is_none(tmp_path):
    plan, path = easydp.plan_memory(mlp(), torch.randn(8, 64), device="cpu", budget="4GiB"), tmp_path / "plan.json"
    plan.save(path)
    assert Plan.load(path) == plan
    for damaged in (path.read_text()[:-20], "[]", '{"layout": 3}'):
        path.write_text(damaged)
        assert Plan.load(path) is None

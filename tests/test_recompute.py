"""Recomputing and offloading change no gradient, no buffer and no random draw: one process, against plain PyTorch."""

import copy
import random
import warnings
import weakref
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from easydp.errors import UsageError
from easydp.fast import cpu, kernels
from easydp.memory import offload, replay
from easydp.memory.offload import moving_cpu_tensors
from easydp.memory.recompute import recompute

SETTINGS = [("full", False), ("selective", False), ("full", True), ("selective", True), ("none", True)]
STEPS = replay.WATCHED_PASSES + 1
aten = torch.ops.aten

policies = pytest.mark.parametrize("policy", ["full", "selective"])


@pytest.fixture(params=[SETTINGS[0], *SETTINGS[3:]], ids=lambda setting: setting[0] + "+offload" * setting[1])
def changed(request):
    """Makes a copy of a model, with each policy in turn."""
    policy, offloads = request.param
    with moving_cpu_tensors(), mock.patch.object(offload, "SMALLEST_BYTES", 1):
        yield lambda model, **options: recompute(copy.deepcopy(model), policy, offload=offloads, **options)


class Block(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(3 * width, width)
        self.drop = nn.Dropout(0.3)

    def forward(self, x):
        return x + self.down(self.drop(F.gelu(self.up(self.norm(x)))))


class Stack(nn.Module):
    def __init__(self, make=Block, route=(0, 1, 2)):
        super().__init__()
        self.h, self.route = nn.ModuleList(make() for _ in range(max(route) + 1)), route

    def forward(self, x):
        for i in self.route:
            x = self.h[i](x)
        return x


class Residual(nn.Module):
    def __init__(self, norm=nn.BatchNorm2d):
        super().__init__()
        self.first, self.norm, self.second = nn.Conv2d(4, 4, 3, padding=1), norm(4), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        out = self.second(self.norm(self.first(x)).relu_())
        out += x
        return out.relu_()


def resnet(norm=nn.BatchNorm2d):
    stages = (nn.Sequential(*(Residual(norm) for _ in range(depth))) for depth in (2, 1))
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), *stages, nn.Flatten())


def flat_mlp():
    layers = [each for _ in range(3) for each in (nn.Linear(16, 16), nn.ReLU(inplace=True), nn.Dropout(0.2))]
    return nn.Sequential(*layers, nn.Linear(16, 16))


def causal_lm(family):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    tokens = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 1, "attention_dropout": 0.2}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | tokens)).train()


def plain_step(model, *inputs):
    model(*inputs).float().square().mean().backward()


def assert_same_training(model, plain, *inputs, step=plain_step, steps=STEPS, tolerance=0.0):
    """Gradients, buffers and the random state, in the watched passes and in one after them."""
    for seed in range(steps):
        found = []
        for each in (model, plain):
            each.zero_grad()
            torch.manual_seed(seed)
            step(each, *inputs)
            found.append(([p.grad for p in each.parameters()], list(each.buffers()), torch.rand(2)))
        assert any(grad is not None for grad in found[1][0])
        torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance)


class Ledger(TorchDispatchMode):
    """The operations that ran, and the memory that they allocated."""

    def __init__(self):
        super().__init__()
        self.ops, self.storages, self.host, self.peak, self._on_host = (
            [],
            weakref.WeakSet(),
            weakref.WeakSet(),
            0,
            False,
        )

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        result = func(*args, **kwargs or {})
        given = [each.untyped_storage() for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and all(each.untyped_storage() is not old for old in given):
                (self.host if self._on_host else self.storages).add(each.untyped_storage())
                self.peak = max(self.peak, self.bytes)
        return result

    @property
    def bytes(self):
        return sum(storage.nbytes() for storage in self.storages)

    @contextmanager
    def on_host(self):
        self._on_host = True
        yield
        self._on_host = False


def saved_bytes(model, *inputs):
    with mock.patch.object(replay, "WATCHED_PASSES", 0), Ledger() as ledger, moving_cpu_tensors(ledger.on_host):
        _output = model(*inputs)
        return ledger.bytes


class Random(nn.Module):
    """A drawn chain of operations, many of them in place."""

    def __init__(self, draw):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(6, momentum=draw.choice([None, 0.1]))
        self.weight = nn.Parameter(torch.randn(8, 8) / 3)
        self.chain = [draw.randrange(12) for _ in range(draw.randint(2, 6))]
        self.requires_grad_(draw.random() < 0.8)

    def forward(self, x):
        for i in self.chain:
            x = [
                self.linear,
                self.norm,
                lambda x: self.linear(x).mul_(0.5),
                lambda x: (x @ self.weight).add_(x),
                lambda x: x @ self.weight,
                lambda x: self.linear(x).relu_() * 1,
                lambda x: F.dropout(x, 0.2),
                lambda x: cpu.dropout(x, 0.2),
                lambda x: (x @ x.mT).softmax(-1) @ x,
                lambda x: F.scaled_dot_product_attention(*[x[None]] * 3)[0] + x,
                lambda x: x * torch.tensor(0.9) + torch.randn_like(x),
                lambda x: torch.cat([half.sin() for half in x.chunk(2, -1)], -1),
            ][i](x)
        return x


@pytest.mark.parametrize("seed", range(6))
def test_drawn_models_train_as_without_it(changed, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    plain = Stack(partial(Random, draw), [*draw.choices(range(3), k=3), 2])
    plain.h[2].requires_grad_(True).chain.append(0)
    plain.h[0].linear = plain.h[2].linear if seed % 3 == 0 else plain.h[0].linear

    def step(model, x):
        with torch.autocast("cpu", enabled=seed % 2 == 1):
            loss = model(x).float().square().mean()
        if seed % 4 == 2:
            loss.backward(retain_graph=True)
        loss.backward()

    assert_same_training(changed(plain, fraction=draw.choice([0.6, 1])), plain, torch.randn(3, 6, 8), step=step)


@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm2d,
        partial(nn.BatchNorm2d, momentum=None),
        nn.SyncBatchNorm,
        partial(nn.InstanceNorm2d, track_running_stats=True),
        lambda width: nn.utils.spectral_norm(nn.Conv2d(width, width, 1)),
        lambda width: nn.utils.parametrizations.spectral_norm(nn.Conv2d(width, width, 1)),
    ],
)
@policies
def test_buffers_move_once(norm, policy):
    def two_passes(model, x):
        (model(x).square().mean() + model(x * 2).mean()).backward()

    plain = resnet(norm)
    assert_same_training(recompute(copy.deepcopy(plain), policy), plain, torch.randn(2, 3, 4, 4), step=two_passes)


class Drifting(Block):
    def __init__(self, size=16):
        super().__init__()
        self.calls, self.table = 0, None
        self.register_buffer("mean", torch.ones(size))
        self.register_buffer("replaced", torch.ones(16))

    def forward(self, x):
        if self.table is None:
            self.table = torch.rand(16, 16) @ torch.eye(16)
        self.calls += 1
        self.mean.mul_(0.9)
        self.replaced = self.replaced + 1
        self.statistic = x.square().mean()
        return super().forward((x @ self.table * self.mean[:16].clone()).sin() * self.replaced / self.calls)


@pytest.mark.parametrize("size", [16, 2**17])
def test_a_block_that_changes_its_own_state_changes_it_once(changed, size):
    plain = Stack(partial(Drifting, size), (0, 1, 1))
    model = changed(plain)
    assert_same_training(model, plain, torch.randn(4, 16))
    assert [block.calls for block in model.h] == [STEPS, 2 * STEPS]


def test_a_statistic_kept_with_its_graph_does_not_chain_the_steps():
    model, sizes = recompute(Stack(Drifting)), []
    with Ledger() as ledger:
        for _ in range(STEPS + 3):
            plain_step(model, torch.randn(4, 16))
            sizes.append(ledger.bytes)
    assert sizes[-1] == sizes[-2]


@pytest.mark.parametrize("blocks", [None, "*"])
def test_a_flat_sequential_with_activations_in_place(changed, blocks):
    plain = flat_mlp()
    assert_same_training(changed(plain, blocks=blocks), plain, torch.randn(2, 4, 16))


def test_a_product_that_is_changed_after_it_left_the_block(changed):
    class Leaky(Block):
        def forward(self, x):
            product = x @ self.up.weight.T
            return product, product.mul(2).sin().cos()

    def step(model, x):
        product, rest = model[0](x)
        (product.add_(1) * rest).sum().backward()

    plain = nn.ModuleList([Leaky()])
    assert_same_training(changed(plain), plain, torch.randn(2, 4, 16), step=step)


@dataclass(frozen=True)
class Extra:
    gate: torch.Tensor
    scale: float


class Keyed(Block):
    def forward(self, *, x, extra, earlier, options):
        out = super().forward(x * extra.gate * extra.scale + sum(earlier)) * options["gain"]
        return {"out": out.tanh(), "more": [(out.sin(), None), Extra(out.cos(), 1.0)], "count": 3}


def test_keywords_nested_outputs_and_arguments_that_change_afterwards(changed):
    def step(model, x):
        earlier, options, extra = [x], {"gain": 1.0}, Extra(x, 2.0)
        for block in model:
            result = block(x=x, extra=extra, earlier=earlier, options=options)
            x, extra = result["out"], result["more"][1]
            earlier.append(result["more"][0][0])
            options["gain"] += 1
        x.sum().backward()

    plain = nn.ModuleList(Keyed() for _ in range(3))
    assert_same_training(changed(plain), plain, torch.randn(4, 16), step=step)


def in_eval_by_backward(model, x):
    loss = model.train()(x).square().mean()
    model.eval()
    loss.backward()


def with_gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    (grad,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    grad.square().sum().backward()


def with_lent_weights(model, x):
    weights = {name: p * 2 for name, p in model.named_parameters()}
    torch.func.functional_call(model, weights, x).square().mean().backward()


def through_func_grad(model, x):
    grads = torch.func.grad(lambda w: torch.func.functional_call(model, w, x).sum())(dict(model.named_parameters()))
    for p, grad in zip(model.parameters(), grads.values(), strict=True):
        p.grad = grad.detach()


def inside_a_checkpoint(reentrant, model, x):
    checkpoint(model, x.clone().requires_grad_(), use_reentrant=reentrant).square().mean().backward()


def saving_on_cpu(model, x):
    with torch.autograd.graph.save_on_cpu():
        plain_step(model, x)


def with_backward_under_autocast(model, x):
    loss = model(x).square().mean()
    with torch.autocast("cpu"):
        loss.backward()


def with_a_passing_hook(model, x):
    with model.h[1].up.register_forward_hook(lambda _, args, kwargs, out: out.sin(), with_kwargs=True):
        loss = model(x).square().mean()
    loss.backward()


@pytest.mark.parametrize(
    "step",
    [
        in_eval_by_backward,
        with_gradient_penalty,
        with_lent_weights,
        through_func_grad,
        partial(inside_a_checkpoint, True),
        partial(inside_a_checkpoint, False),
        saving_on_cpu,
        with_backward_under_autocast,
        with_a_passing_hook,
    ],
)
def test_other_ways_to_take_a_step(changed, step):
    plain = Stack(route=(0, 1, 1))
    assert_same_training(changed(plain), plain, torch.randn(4, 16), step=step)


class Differentiating(Block):
    def forward(self, x):
        x = self.norm(x)
        return x + torch.autograd.grad(super().forward(x).square().sum(), x, create_graph=True)[0].tanh()


class Checkpointing(Block):
    def forward(self, x):
        return checkpoint(super().forward, x.sin(), use_reentrant=False).tanh()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(16, 16)

    def forward(self, x):
        return self.cell(x, self.cell(x))


class Adapted(Block):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)
        self.adapter = nn.Linear(16, 16)

    def forward(self, x):
        return super().forward(x) + self.adapter(x).tanh()


@pytest.mark.parametrize("make", [Differentiating, Checkpointing, Recurrent, Adapted])
def test_other_kinds_of_block(changed, make):
    plain = Stack(make, (0, 1))
    assert_same_training(changed(plain), plain, torch.randn(4, 16))


def test_torchs_own_encoder_with_a_chosen_attention_backend(changed):
    def step(model, x):
        with sdpa_kernel(SDPBackend.MATH):
            loss = model(x, src_key_padding_mask=x[..., 0] > 1).square().mean()
        loss.backward()

    plain = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, dropout=0, batch_first=True), 2)
    assert_same_training(changed(plain), plain, torch.randn(2, 6, 8), step=step)


def test_lazy_modules():
    plain, model = (Stack(lambda: nn.Sequential(nn.LazyLinear(5), nn.Dropout(), nn.Tanh())) for _ in range(2))
    assert_same_training(recompute(model), plain, torch.randn(4, 16))


def test_hooks_that_observe_fire_once_and_those_that_take_part_are_repeated(changed):
    plain = Stack()
    model, fired = changed(plain), []
    for each in (model, plain):
        each.h[0].up.register_forward_hook(lambda _, args, out: out * 2)
        each.h[1].up.register_forward_hook(lambda _, args, out: (out.detach().add_(1), None)[1])
    for module in model.modules():
        module.register_forward_pre_hook(lambda module, args: fired.append(module))
        module.register_forward_hook(lambda module, args, out: fired.append(module))
    assert_same_training(model, plain, torch.randn(4, 16))
    assert {fired.count(module) for module in fired} == {2 * STEPS}


@torch.library.custom_op("easydp_test::noisy", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


noisy.register_autograd(lambda ctx, grad: grad)


def test_a_kept_operation_that_draws_leaves_the_generator_where_it_had():
    """As fused attention with dropout does on a GPU."""

    class Noisy(Block):
        def forward(self, x):
            return super().forward(noisy(x))

    plain = Stack(Noisy)
    with mock.patch.dict("easydp._torch.checkpoint._PRODUCTS", easydp_test={"noisy"}):
        model = recompute(copy.deepcopy(plain), "selective")
        assert_same_training(model, plain, torch.randn(4, 16))
        with Ledger() as ledger:
            plain_step(model, torch.randn(4, 16))
    assert ledger.ops.count(torch.ops.easydp_test.noisy.default) == 3


def tuned_bert(onednn=False, **sizes):
    from easydp.fast.masked_lm import MaskedLM, Parts
    from fast_parity import PAD, stock_model

    lm = MaskedLM(stock_model("bert", trained=False, **sizes).train(), PAD)
    lm.use(Parts(partial(kernels.row_by_row, dropout=cpu.dropout), masked_head=True, trim_last_layer=True))
    with mock.patch.object(cpu, "_prefers_onednn", lambda: onednn):
        cpu.tune(lm)
    return lm


@pytest.mark.parametrize("path", ["stock", "onednn", "pad_inside"])
def test_the_padding_free_path(changed, path):
    from easydp.fast.masked_lm import Parts
    from fast_parity import random_rows

    plain = tuned_bert(path == "onednn")
    if path in ("stock", "pad_inside"):
        plain.use(Parts() if path == "stock" else Parts(kernels.pad_inside, True, True))
    assert_same_training(changed(plain), plain, plain.collate(random_rows(1)))


@pytest.mark.parametrize("model", ["onednn", "convolution", "attention"])
def test_selective_makes_no_product_twice(model):
    from fast_parity import random_rows

    if model == "onednn":
        net, op = tuned_bert(onednn=True), torch.ops.mkldnn._linear_pointwise.default
        x = net.collate(random_rows(1))
    elif model == "convolution":
        net, op, x = resnet(), aten.convolution.default, torch.randn(2, 3, 4, 4)
    else:
        net = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, dropout=0, batch_first=True), 2)
        op, x = aten._scaled_dot_product_flash_attention_for_cpu.default, torch.randn(2, 6, 8)
    counts = {}
    for policy in ("none", "selective", "full"):
        with Ledger() as ledger:
            plain_step(recompute(net, policy), x)
        counts[policy] = ledger.ops.count(op)
    assert 0 < counts["none"] == counts["selective"] < counts["full"]


def test_peak_memory_in_the_proportions_of_bert_base_at_512_tokens():
    from fast_parity import masked_rows

    lm, peaks = tuned_bert(num_hidden_layers=12, hidden_size=48, num_attention_heads=6, intermediate_size=192), {}
    batch = lm.collate(masked_rows([64]))
    for p in lm.parameters():
        p.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    for policy in ("none", "selective", "full"):
        with Ledger() as ledger, mock.patch.object(replay, "WATCHED_PASSES", 0):
            recompute(lm, policy)(batch).backward()
        peaks[policy] = ledger.peak
    assert peaks["full"] < 0.2 * peaks["none"] and peaks["selective"] < 0.4 * peaks["none"], peaks


@pytest.mark.parametrize(("policy", "offloads"), SETTINGS)
def test_it_runs_on_fake_tensors_and_so_reads_no_value(policy, offloads):
    with FakeTensorMode(), moving_cpu_tensors():
        model = recompute(Stack(Normed, (0,)), policy, offload=offloads)
        model.h[0].linear.register_forward_hook(lambda _, args, out: out * torch.tensor(2.0))
        for _ in range(STEPS):
            plain_step(model, torch.randn(64, 16))


@pytest.mark.parametrize("policy", ["none", "selective", "full"])
def test_offloading_leaves_only_the_output(policy):
    x = torch.randn(512, 16)
    assert saved_bytes(recompute(Stack(), policy, offload=True), x) == x.nbytes


def test_offloading_copies_a_storage_once_and_never_a_weight():
    class Thrice(nn.Linear):
        def forward(self, x):
            first, second = x.chunk(2)
            return F.linear(x.sin(), self.weight.detach()) + (first * second).sum() + super().forward(x)

    model = recompute(nn.ModuleList([Thrice(64, 64)]), "none", blocks=Thrice, offload=True)
    data = torch.randn(1000, 64)
    for x, copies in ((data[:32].clone(), 1), (data[64:96], 1)):
        with Ledger() as ledger, moving_cpu_tensors(ledger.on_host):
            _output = model[0](x.requires_grad_())
            assert [storage.nbytes() for storage in ledger.host] == [x.nbytes] * copies
    with Ledger() as ledger:
        plain_step(model[0], x)
    assert aten.copy_.default not in ledger.ops, "a CPU tensor is on the host already"


def test_offloading_fetches_one_block_ahead():
    model, fetched = recompute(Stack(route=range(4)), offload=True), []
    with Ledger() as ledger, moving_cpu_tensors():
        loss = model(torch.randn(64, 16)).sum()
        ledger.ops.clear()
        for block in model.h:
            block.up.weight.register_hook(lambda _: fetched.append(ledger.ops.count(aten.copy_.default)))
        loss.backward()
    assert fetched == [2, 3, 4, 4]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_generation_caches_are_off_only_while_training(family, tmp_path):
    plain, ids = causal_lm(family), torch.randint(2, 50, (2, 7))
    model = recompute(copy.deepcopy(plain), fraction=0.5)

    def step(each, ids):
        output = each(ids, labels=ids)
        assert any(key in ("cache", "past_key_values") for key in output) == (each is plain)
        output.loss.backward()

    assert_same_training(model, plain, ids, step=step, tolerance=1e-6)
    results = []
    for i, each in enumerate((model, plain)):
        torch.manual_seed(0)
        with Ledger() as ledger:
            results.append((each.generate(ids, max_new_tokens=3).tolist(), ledger.ops.count(aten.cat.default)))
        each.save_pretrained(tmp_path / str(i))
        assert len(each.eval()(ids)) == 2
    assert results[0] == results[1]
    assert (tmp_path / "0/config.json").read_text() == (tmp_path / "1/config.json").read_text()


def test_a_cache_that_the_caller_filled_is_read_and_grows_once(changed):
    def step(model, ids):
        with torch.no_grad():
            name, cache = list(model(ids[:, :3]).items())[1]
        model(ids, labels=ids, **{name: cache}).loss.backward()
        assert cache.get_seq_length() == 10

    plain = causal_lm("llama")
    assert_same_training(changed(plain), plain, torch.randint(50, (2, 7)), step=step)


def test_beside_transformers_own_checkpointing():
    plain, ids = causal_lm("llama"), torch.randint(50, (2, 7))
    model = recompute(copy.deepcopy(plain))
    for each in (model, plain):
        each.gradient_checkpointing_enable()
    assert_same_training(model, plain, ids, step=lambda each, ids: each(ids, labels=ids).loss.backward())
    with pytest.raises(UsageError, match="gradient_checkpointing_disable"):
        recompute(plain)


@contextmanager
def counting_graphs():
    """A backend that partitions as inductor does, and the graphs that it was given."""
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with warnings.catch_warnings(), torch._functorch.config.patch(enable_autograd_cache=False):
        warnings.simplefilter("ignore")
        yield backend, graphs
    torch.compiler.reset()


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(16, 16), nn.BatchNorm1d(16)

    def forward(self, x):
        return F.dropout(self.norm(self.linear(x)).sin().cos(), 0.2)


@pytest.mark.parametrize(("policy", "offloads"), SETTINGS[:2] + SETTINGS[3:4])
def test_compiled_blocks_share_a_graph_and_keep_less(policy, offloads):
    plain, x = Stack(Normed), torch.randn(64, 16, requires_grad=True)
    model = recompute(copy.deepcopy(plain), policy, offload=offloads)
    with counting_graphs() as (backend, graphs), moving_cpu_tensors():
        for block in model.h:
            block.compile(backend=backend, dynamic=policy == "full", fullgraph=not offloads)
        for each in (model, plain):
            each.h[0](x)
        for_one_block = len(graphs)
        assert_same_training(model, plain, x, steps=2, tolerance=1e-5)
        assert len(graphs) == for_one_block
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
            model(x)
        assert kept.count(x.shape) == (0 if offloads else 3 if policy == "full" else 6)


def test_it_can_be_switched_after_the_whole_model_was_compiled():
    plain, x = Stack(Normed, (0,)), torch.randn(64, 16)
    with counting_graphs() as (backend, graphs):
        model = torch.compile(copy.deepcopy(plain), backend=backend, fullgraph=True)
        for policy in ("none", "full"):
            assert_same_training(recompute(model, policy), plain, x, steps=1, tolerance=1e-5)
        assert ["checkpoint" in graph.code for graph in graphs] == [False, True]


def test_a_compiled_block_with_a_graph_break_is_recomputed_eagerly():
    class Broken(Normed):
        def forward(self, x):
            x = super().forward(x)
            torch._dynamo.graph_break()
            return x.sin()

    plain = Stack(Broken, (0, 1))
    model = recompute(copy.deepcopy(plain), "selective")
    with counting_graphs() as (backend, _), mock.patch.object(replay, "_run_block", wraps=replay._run_block) as passes:
        for block in model.h:
            block.compile(backend=backend)
        assert_same_training(model, plain, torch.randn(8, 16))
    assert passes.call_count == 2 * 2 * STEPS


@policies
def test_a_compiled_layer_inside_a_block(policy):
    plain = Stack(route=(0,))
    model = recompute(copy.deepcopy(plain), policy)
    with counting_graphs() as (backend, graphs):
        model.h[0].up.compile(backend=backend)
        model.h[0].down.register_forward_hook(lambda *_: None)
        assert_same_training(model, plain, torch.randn(8, 16), tolerance=1e-6)
    assert len(graphs) <= 1

"""Recomputing and offloading on CUDA: `scripts/test tests/gpu`."""

import copy

import pytest
import torch
from torch import nn

from easydp.fast import kernels
from easydp.fast.masked_lm import MaskedLM, Parts
from easydp.memory.recompute import recompute
from easydp.nested import to_device
from fast_parity import PAD, random_rows, stock_model
from test_recompute import SETTINGS, STEPS, Block, Stack, assert_same_training, resnet
from test_recompute_ranks import _generated_model
from wrapper_parity import MODES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

settings = pytest.mark.parametrize(("policy", "offload"), SETTINGS)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 128, dropout=0.2, batch_first=True), 3)


def in_half_precision(model, *inputs):
    with torch.autocast("cuda", torch.float16):
        loss = model(*inputs).float().square().mean()
    loss.backward()


@settings
@pytest.mark.parametrize(("make", "shape"), [(encoder, (4, 96, 64)), (resnet, (8, 3, 16, 16))])
def test_gradients_equal_those_without_it(policy, offload, make, shape):
    """The encoder's fused attention draws its dropout from the device's generator."""
    plain, x = make().cuda(), torch.randn(shape, device="cuda")
    model = recompute(copy.deepcopy(plain), policy, offload=offload)
    assert_same_training(model, plain, x, tolerance=1e-4)
    assert_same_training(model, plain, x, step=in_half_precision, tolerance=1e-3)


@settings
def test_the_variable_length_kernel(policy, offload):
    kernel, _ = kernels.choose_gpu_kernel(torch.device("cuda"), torch.float16, heads=4, size=8)
    plain = MaskedLM(stock_model("bert").cuda().train(), PAD)
    plain.use(Parts(kernel, masked_head=True, trim_last_layer=True))
    model = recompute(copy.deepcopy(plain), policy, offload=offload)

    def step(lm, batch):
        with torch.autocast("cuda", torch.float16):
            loss = lm(batch) / len(batch.labels)
        loss.backward()

    batch = to_device(plain.collate(random_rows(1)), torch.device("cuda"))
    assert_same_training(model, plain, batch, step=step, tolerance=2e-3)


@pytest.mark.parametrize("policy", ["none", "selective", "full"])
def test_offloading_frees_the_device_and_never_blocks_the_host(policy):
    """Large enough for the copies to lag behind the host, where a missing wait would show in the gradients."""
    plain, x = Stack(lambda: Block(512), range(6)).cuda(), torch.randn(16384, 512, device="cuda")
    model = recompute(copy.deepcopy(plain), policy, offload=True)
    assert_same_training(model, plain, x, steps=STEPS + 3, tolerance=1e-5)
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        output = model(x)
        assert torch.cuda.memory_allocated() - before < 1.1 * output.nbytes
        output.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@settings
def test_compiled_blocks(policy, offload):
    plain, x = Stack(lambda: Block(64)).cuda().eval(), torch.randn(256, 64, device="cuda")
    model = recompute(copy.deepcopy(plain), policy, offload=offload)
    torch.compiler.reset()
    for block in model.h:
        block.compile(dynamic=True)
    assert_same_training(model, plain, x, tolerance=1e-4)


def _without_tf32(*settings):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        _generated_model(*settings)


@pytest.mark.parametrize(("shard", "in_backward"), MODES)
def test_under_the_wrapper(ranks, shard, in_backward):
    for seed in range(len(SETTINGS)):
        ranks.run(min(torch.cuda.device_count(), 2), _without_tf32, shard, in_backward, seed, device="cuda")

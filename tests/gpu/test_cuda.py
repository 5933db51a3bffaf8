"""The parity tests of the CPU suite, on CUDA and NCCL: `scripts/test tests/gpu`."""

import os
import tempfile
from dataclasses import replace
from unittest import mock

import pytest
import torch

import checkpointed
from easydp import Callback, metrics
from easydp.fast import kernels
from fast_parity import MAIN_FAMILIES, assert_same_as_stock, fast_copy, random_rows, stock_model
from in_process import assert_same_run, build, fit
from wrapper_parity import OPTIMIZERS, SHARDS, matches_plain

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 5e-2, torch.float16: 1e-2}


def gpus(count):
    return pytest.param(
        count, marks=pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPUs")
    )


@pytest.fixture(params=TOLERANCES, ids=str)
def dtype(request):
    if request.param == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this card has no bf16")
    return request.param


def test_a_variable_length_kernel_passes_the_probe(dtype):
    kernel, name = kernels.choose_gpu_kernel(torch.device("cuda"), dtype, heads=12, size=64, dropout=False)
    assert kernel is not kernels.pad_inside, name


def test_flash_attention_passes_it_with_dropout():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no FlashAttention")
    kernel, name = kernels.choose_gpu_kernel(torch.device("cuda"), torch.bfloat16, heads=12, size=64)
    assert kernel is not kernels.pad_inside, name


@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_loss_and_every_gradient_equal_the_stock_padded_models(family, dtype, fallback):
    stock = stock_model(family).cuda()
    lm, path = fast_copy(stock, dtype)
    assert path.startswith("padding-free") and "head and last layer" in path
    if fallback:
        lm.use(replace(lm.parts, kernel=kernels.pad_inside))
    for seed in range(6):
        assert_same_as_stock(lm, stock, random_rows(seed), None if dtype == torch.float32 else dtype, TOLERANCES[dtype])


def _matches_plain_without_tf32(*settings):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        matches_plain(*settings)


@pytest.mark.parametrize("clip", [None, 0.5])
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("shard", SHARDS)
@pytest.mark.parametrize("world_size", [gpus(1), gpus(2), gpus(3)])
def test_training_equals_plain_pytorch(ranks, world_size, shard, in_backward, clip):
    for seed, name in enumerate(OPTIMIZERS):
        settings = shard, in_backward, clip, 1 + seed % 2, name, seed
        ranks.run(world_size, _matches_plain_without_tf32, *settings, device="cuda")


@pytest.mark.parametrize("world_size", [gpus(1), gpus(2), gpus(3)])
def test_the_layout_does_not_change_the_run(ranks, world_size):
    (expected,) = ranks.run(1, fit, "train.micro_batch_size=4", "train.step_in_backward=false", device="cuda")
    for found in ranks.run(world_size, fit, "train.micro_batch_size=4", device="cuda"):
        assert_same_run(found, expected)


@pytest.mark.parametrize("override", ["train.precision=auto", "train.precision=fp16", "train.compile=true"])
def test_it_learns(ranks, override):
    (found,) = ranks.run(1, fit, override, device="cuda", timeout=600)
    before, after = found.series("eval/loss")
    assert after < before - 0.3


def _deterministic_run(*arguments):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    try:
        return checkpointed.run(*arguments)[1]
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("shard", SHARDS)
@pytest.mark.parametrize("world_size", [gpus(1), gpus(2)])
def test_a_resume_is_bit_identical(ranks, tmp_path, world_size, shard):
    def run(name, stop):
        return ranks.run(
            world_size, _deterministic_run, tmp_path / name, "adamw", 0, {"shard": shard}, stop, device="cuda"
        )

    run("parts", 3)
    torch.testing.assert_close(run("parts", 6), run("whole", 6), rtol=0, atol=0)


class ForbidSyncs(Callback):
    def on_step(self, run, step):
        torch.cuda.set_sync_debug_mode("error" if 2 <= step < 4 else "default")


def _steps_without_a_sync():
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(metrics, "FETCH_SECONDS", 1e6):
        return build(["train.steps=5", "train.precision=auto"], folder, [ForbidSyncs()]).fit()["steps"]


@pytest.mark.parametrize("world_size", [gpus(1), gpus(2)])
def test_a_steady_step_never_waits_for_the_gpu(ranks, world_size):
    assert ranks.run(world_size, _steps_without_a_sync, device="cuda") == [5] * world_size

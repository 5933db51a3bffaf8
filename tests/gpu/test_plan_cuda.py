"""The plan against CUDA's allocator."""

import gc

import pytest
import torch
from transformers import BertConfig, BertForMaskedLM, GPT2Config, GPT2LMHeadModel

import easydp
from easydp import precision
from easydp.cluster import cards

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

MODELS = {
    "bert": lambda: BertForMaskedLM(BertConfig(num_hidden_layers=6)),
    "gpt2": lambda: GPT2LMHeadModel(GPT2Config(n_layer=6)),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("policy", "offload"), [("none", False), ("selective", False), ("full", False), ("full", True)]
)
def test_tensor_bytes_are_within_5_percent(name, dtype, policy, offload):
    if dtype == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this card has no bf16")
    net, ids = MODELS[name](), torch.ones(8, 512, dtype=torch.long)
    batch = {"input_ids": ids, "labels": ids}
    plan = easydp.plan_memory(net, batch, device="cuda", precision=dtype, recompute=policy, offload=offload)

    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = easydp.EasyDataParallel(easydp.recompute(net, policy, offload=offload), gpus=[0])
    optimizer = model.prepare_optimizer(torch.optim.AdamW(model.parameters()))
    for _ in range(3):
        with precision.autocast(dtype, model.ranks.device):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert plan.tensor_bytes == pytest.approx(torch.cuda.max_memory_allocated() - before, rel=0.05)


def test_nvml_sees_memory_that_is_in_use():
    held = torch.empty(2**30, dtype=torch.uint8, device="cuda:0")
    assert "GPU 0" in cards.other_users(1)[0]
    assert held.nbytes < cards.card_budget(1) < torch.cuda.get_device_properties(0).total_memory

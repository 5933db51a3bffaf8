"""Makes fake CPU tensors use memory as CUDA tensors do, so that planning for a GPU needs neither one nor its build.

The two differ in what backward keeps: attention and dropout are fused on CUDA, its autocast sends more
operations to fp32, and its optimizers work on whole lists.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from easydp._torch import fake

_IN_FP32 = (
    "layer_norm", "group_norm", "rms_norm", "softmax.int", "log_softmax.int", "softplus",
    "pow.Tensor_Scalar", "exp", "log", "log1p", "rsqrt", "reciprocal", "cumsum", "sum", "sum.dim_IntList",
)  # fmt: skip
_HALF = (torch.float16, torch.bfloat16)


@contextmanager
def applied() -> Iterator[None]:
    kernels: dict[tuple[str, str], Callable[..., Any]] = {
        ("scaled_dot_product_attention", "AutogradCPU"): _attention,
        ("dropout", "AutogradCPU"): _dropout,
    }
    for name in _IN_FP32:
        packet, _, overload = name.partition(".")
        kernels[name, "AutocastCPU"] = partial(
            _in_fp32, getattr(getattr(torch.ops.aten, packet), overload or "default")
        )
    with (
        fake.kernels_replaced(kernels),
        fake.foreach_by_default(),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),  # a plain LSTM keeps about what cuDNN's does
        patch.object(nn.SyncBatchNorm, "forward", nn.BatchNorm2d.forward),
    ):
        yield


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    p: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(q.dtype)
    fusable = q.dim() == 4 and q.dtype != torch.float64 and q.shape[-1] % (16 // q.element_size()) == 0
    if fusable and q.dtype in _HALF and mask is None and q.shape[-1] == v.shape[-1] <= 256:
        return fake.sdpa_flash(q, k, v, p, causal, scale)
    if fusable and q.shape[1] == k.shape[1]:
        bias = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
        return fake.sdpa_efficient(q, k, v, bias, p, causal, scale)
    return fake.sdpa_math(q, k, v, mask, p, causal, scale=scale, enable_gqa=enable_gqa)


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    return torch.native_dropout(x, p, True)[0] if train and p and x.numel() else x


def _in_fp32(op: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        return op(*(x.float() if isinstance(x, Tensor) and x.dtype in _HALF else x for x in args), **kwargs)

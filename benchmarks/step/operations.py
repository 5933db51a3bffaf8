"""Reads a profile: how much was multiplied, and which kind of work the time went to."""

import re
from collections.abc import Callable, Container, Iterable, Iterator
from math import prod

from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

Shapes = list[list[int]]

LINEAR = "linear multiplies"
ATTENTION = "attention multiplies and softmax"
DROPOUT = "dropout"
ELEMENTWISE = "other element-wise work and norms"
OPTIMIZER = "optimizer update"
COMMUNICATION = "communication and waiting"
OTHER = "Python and other"
PARTS = (LINEAR, ATTENTION, DROPOUT, ELEMENTWISE, OPTIMIZER, COMMUNICATION, OTHER)

# An operation belongs to the first pattern that matches it or, failing that, the nearest one around it.
_PATTERNS = {
    COMMUNICATION: re.compile(rf"^(c10d::|gloo:|nccl:|{COMMUNICATION}$)"),
    OPTIMIZER: re.compile(r"^(Optimizer\.|aten::_fused_adam)"),
    DROPOUT: re.compile(r"dropout", re.IGNORECASE),
    ATTENTION: re.compile(r"attention|^aten::(bmm|baddbmm_?|_?(safe_)?softmax\w*)$", re.IGNORECASE),
    LINEAR: re.compile(r"^(aten::(mm|addmm_?)$|mkldnn::|aten::mkldnn_linear)"),
}


def _product(left: list[int], right: list[int]) -> int:
    return 2 * prod(left) * right[-1]


def _attention(query: list[int], key: list[int], products: int) -> int:
    return 2 * products * prod(query) * key[-2]


# Fused attention has two products forward, and five backward because it makes the scores again.
# CUDA's variable-length kernels are missing: their rows' lengths are not in the shapes.
_FLOPS: dict[str, Callable[[Shapes], int]] = {
    "aten::mm": lambda s: _product(s[0], s[1]),
    "aten::bmm": lambda s: _product(s[0], s[1]),
    "aten::addmm": lambda s: _product(s[1], s[2]),
    "aten::addmm_": lambda s: _product(s[1], s[2]),
    "aten::baddbmm": lambda s: _product(s[1], s[2]),
    "aten::baddbmm_": lambda s: _product(s[1], s[2]),
    "mkldnn::_linear_pointwise": lambda s: 2 * prod(s[0]) * s[1][0],
    "aten::_scaled_dot_product_flash_attention_for_cpu": lambda s: _attention(s[0], s[1], 2),
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward": lambda s: _attention(s[1], s[2], 5),
    "aten::_scaled_dot_product_efficient_attention": lambda s: _attention(s[0], s[1], 2),
    "aten::_scaled_dot_product_efficient_attention_backward": lambda s: _attention(s[1], s[2], 5),
}


def _outwards(event: FunctionEvent | None) -> Iterator[FunctionEvent]:
    while event is not None:
        yield event
        event = event.cpu_parent


def multiplied(events: Iterable[FunctionEvent]) -> int:
    """The FLOPs of the matrix multiplies that ran. One that is made of others counts once."""
    return sum(
        _FLOPS[event.name](event.input_shapes)
        for event in events
        if event.name in _FLOPS and not any(outer.name in _FLOPS for outer in _outwards(event.cpu_parent))
    )


def _part(event: FunctionEvent, dropouts: Container[int] = ()) -> str:
    # The self time of an autograd node or a labelled block is the Python and dispatch between its operations.
    if not event.name.startswith(("aten::", "mkldnn::")):
        return COMMUNICATION if _PATTERNS[COMMUNICATION].search(event.name) else OTHER
    for outer in _outwards(event):
        if outer.name == "MulBackward0" and outer.sequence_nr in dropouts:
            return DROPOUT
        for part, pattern in _PATTERNS.items():
            if pattern.search(outer.name):
                return part
    return ELEMENTWISE


def breakdown(events: Iterable[FunctionEvent], seconds: float, device: str) -> dict[str, float]:
    """Seconds by part, which sum to `seconds`, the wall time profiled.

    On CPU these are self times on the training thread; gloo's threads, which move the bytes, lengthen
    whichever operation they interrupt. On CUDA they are kernel times, and since NCCL's kernels overlap the
    rest, the time that no other kernel fills is all put under the last part.
    """
    events = [event for event in events if event.device_type == DeviceType.CPU and not event.is_async]
    training_thread = next(event.thread for event in events if _part(event) == LINEAR)
    # Dropout's backward is a plain product, known only by the number that it shares with the forward one.
    dropouts = {event.sequence_nr for event in events if event.name == "aten::mul" and _part(event) == DROPOUT}
    parts = dict.fromkeys(PARTS, 0.0)
    for event in events:
        part = _part(event, dropouts)
        if device == "cuda":
            parts[part] += 0.0 if part == COMMUNICATION else event.self_device_time_total / 1e6
        elif event.thread == training_thread:
            parts[part] += event.self_cpu_time_total / 1e6
    parts[OTHER] += seconds - sum(parts.values())
    return parts

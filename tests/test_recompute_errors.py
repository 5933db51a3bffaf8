"""A block that cannot be repeated is an error that names the block, the operation and the line."""

import inspect
import random

import numpy as np
import pytest
import torch

from easydp.memory.offload import moving_cpu_tensors
from easydp.memory.recompute import RecomputeError, recompute
from test_recompute import STEPS, Block, Stack, plain_step, policies

TABLES = {}


def shorter(x, second):
    return x + x[: 2 if second else 3].sin().sum()  # forward, recomputed


def other_line(x, second):
    if second:
        return x.cos()  # recomputed
    return x.sin()  # forward


def one_more(x, second):
    if second:
        x = x.exp()  # recomputed
    return x.sin()  # forward


def other_operation(x, second):
    return (x.cos if second else x.sin)()  # forward, recomputed


def other_scalar(x, second):
    return x * (3.0 if second else 2.0)  # forward, recomputed


def own_generator(x, second, generator=torch.Generator()):  # noqa: B008
    return x * torch.rand(x.shape, generator=generator)  # forward, recomputed


def from_numpy(x, second):
    return x * torch.tensor(np.random.rand(16), dtype=x.dtype)  # forward


def from_python(x, second):
    return x + random.random()  # forward, recomputed


def fails(x, second):
    return x + x[5 if second else 0].sin()  # forward, recomputed


def table_made_once(x, second):
    if x.shape not in TABLES:
        TABLES[x.shape] = torch.ones(4, 16) @ torch.ones(16, 16)
    return x * TABLES[x.shape]


class Fickle(Block):
    trick = None

    def forward(self, x):
        x = self.norm(x)
        return super().forward(self.trick(x, torch._C._current_graph_task_id() != -1) if self.trick else x)


def model_with(trick, policy, after):
    model = recompute(Stack(Fickle), policy)
    for _ in range(after):
        plain_step(model, torch.randn(4, 16))
    model.h[1].trick = trick
    return model


def assert_names(trick, policy, after, operations):
    with pytest.raises(RecomputeError, match=r"block h\.1 \(Fickle\)") as caught:
        plain_step(model_with(trick, policy, after), torch.randn(4, 16))
    passes = dict(zip(("forward", "recomputed"), str(caught.value).split("  recomputed: "), strict=True))
    lines, start = inspect.getsourcelines(trick)
    for (name, text), operation in zip(passes.items(), operations, strict=True):
        assert operation in text
        for number, line in enumerate(lines, start):
            assert name not in line.partition("#")[2] or f"{__file__}:{number}: {line.strip()}" in text


@pytest.mark.parametrize(
    ("trick", "operations"),
    [
        (shorter, ["aten.slice(float32[4, 16], 0, 0, 3)", "aten.slice(float32[4, 16], 0, 0, 2)"]),
        (other_line, ["aten.sin", "aten.cos"]),
        (one_more, ["aten.sin", "aten.exp"]),
        (other_operation, ["aten.sin", "aten.cos"]),
        (other_scalar, ["aten.mul(float32[4, 16], 2.0)", "aten.mul(float32[4, 16], 3.0)"]),
        (own_generator, ["a generator in state"] * 2),
        (from_numpy, ["aten.lift_fresh", "other values"]),
        (from_python, ["aten.add"] * 2),
        (fails, ["aten.select(float32[4, 16], 0, 0)", "raised IndexError"]),
    ],
)
@policies
def test_in_the_first_passes_any_operation_is_named(trick, operations, policy):
    assert_names(trick, policy, 0, operations)


@pytest.mark.parametrize(
    ("trick", "operations"),
    [
        (shorter, ["sin, saving float32[3, 16]", "sin, saving float32[2, 16]"]),
        (other_line, ["sin, saving", "cos, saving"]),
        (one_more, ["sin, saving", "exp, saving"]),
        (fails, ["sin, saving", "raised IndexError"]),
    ],
)
@policies
def test_later_the_operation_that_saved_something_else_is_named(trick, operations, policy):
    assert_names(trick, policy, STEPS, operations)


@policies
def test_other_operations_with_the_same_values_are_no_error(policy):
    TABLES.clear()
    plain_step(model_with(table_made_once, policy, 0), torch.randn(4, 16))


@pytest.mark.parametrize("offload", [False, True])
def test_an_input_that_is_changed_after_the_block(offload):
    block, x = recompute(Stack(), offload=offload).h[0], torch.randn(64, 16)
    with moving_cpu_tensors(), pytest.raises(RecomputeError, match=r"h\.0 .* an input has been modified"):
        x += block(x)
        x.sum().backward()


def test_an_input_that_a_block_begins_to_change_late():
    model = recompute(Stack(Fickle))
    for _ in range(STEPS):
        plain_step(model, torch.randn(4, 16))
    model.h[1].norm.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
    with pytest.raises(RecomputeError, match="had not done that in its first passes"):
        plain_step(model, torch.randn(4, 16))


def test_a_weight_that_is_changed_before_backward():
    model = recompute(Stack())
    loss = model(torch.randn(4, 16)).sum()
    model.h[1].up.bias.detach().add_(1)
    with pytest.raises(RecomputeError, match=r"h\.1 .* a weight has been modified"):
        loss.backward()


def test_a_large_buffer_that_is_changed_before_backward():
    model = recompute(Stack())
    model.h[1].register_buffer("table", torch.zeros(2**17))
    loss = model(torch.randn(4, 16)).sum()
    model.h[1].table.add_(1)
    with pytest.raises(RecomputeError, match=r"the buffer Block\.table"):
        loss.backward()


@pytest.mark.parametrize("policy", ["none", "selective", "full"])
def test_overwriting_a_saved_tensor_stays_an_error(policy):
    model = recompute(Stack(Fickle), policy, offload=True)
    model.h[1].trick = lambda x, _: x.sigmoid().add_(1)
    with moving_cpu_tensors(), pytest.raises(RuntimeError, match="modified by an inplace operation"):
        plain_step(model, torch.randn(64, 16))


@policies
def test_an_error_in_the_forward_pass_leaves_the_model_usable(policy):
    model = model_with(lambda x, _: 1 / 0, policy, 0)
    hook = model.h[1].norm.register_forward_hook(lambda *_: None)
    hooks = dict(model.h[1].norm._forward_hooks)
    with pytest.raises(ZeroDivisionError), hook:
        try:
            model(torch.randn(4, 16))
        finally:
            assert model.h[1].norm._forward_hooks == hooks
    model.h[1].trick = None
    plain_step(model, torch.randn(4, 16))

"""Takes on parameters that were added after wrapping, such as a new head or adapter."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.modules import module as hooks

from easydp.errors import UsageError
from easydp.parallel import graph, start
from easydp.parallel.reducer import Reducer, alive

_count = 0  # of parameters and submodules given to any module, so that no step has to search the model


def adopt(reducer: Reducer) -> None:
    """New parameters start from rank 0's too, so if there are any, every rank must call it."""
    if reducer.additions_seen == _count:
        return
    reducer.additions_seen = _count
    if new := reducer.unknown():
        ranks, module = reducer.ranks, reducer.module
        start.check_same(ranks, start.named_tensors(module))
        start.place_tensors(ranks, new + [buffer for buffer in module.buffers() if buffer.device != ranks.device])
        reducer.adopt(new)


def adopt_for_optimizer(reducer: Reducer, params: list[Tensor]) -> None:
    """Make sure that an optimizer's parameters get averaged gradients, even those outside the model, as in a loss."""
    adopt(reducer)
    own, others = reducer.known(), set().union(*(other.known() for other in alive if other is not reducer))
    if any(isinstance(p, DTensor) and p not in own and graph.can_train(p) for p in params):
        raise UsageError("The optimizer holds sharded parameters of another model: give each model its own optimizer.")
    if outside := [p for p in params if p not in own and p not in others and graph.can_train(p)]:
        start.check_same(reducer.ranks, [("a parameter outside the model", p) for p in outside])
        start.place_tensors(reducer.ranks, outside)
        reducer.adopt(outside)
    for each in list(alive):  # an earlier optimizer would keep the gradients to itself
        for claim in {each.plan.claims[p] for p in params if p in each.plan.claims}:
            if consumer := claim.consumer():
                consumer.retire()
            else:
                each.release({claim})


def _note(*_: object) -> None:
    global _count
    if not torch.compiler.is_compiling():
        _count += 1


hooks.register_module_parameter_registration_hook(_note)
hooks.register_module_module_registration_hook(_note)

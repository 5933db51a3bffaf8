"""Takes on parameters that were added after wrapping, such as a new head or adapter."""

import torch
from torch.nn.modules import module as hooks

from easydp.parallel import start
from easydp.parallel.reducer import Reducer

_count = 0  # of parameters and submodules given to any module, so that no step has to search the model


def adopt(reducer: Reducer) -> None:
    """New parameters start from rank 0's too, so if there are any, every rank must call it."""
    if reducer.additions_seen == _count:
        return
    reducer.additions_seen = _count
    if new := reducer.unknown():
        ranks, module = reducer.ranks, reducer.module
        start.check_same_model(ranks, module)
        start.place_tensors(ranks, new + [buffer for buffer in module.buffers() if buffer.device != ranks.device])
        reducer.adopt()


def _note(*_: object) -> None:
    global _count
    if not torch.compiler.is_compiling():
        _count += 1


hooks.register_module_parameter_registration_hook(_note)
hooks.register_module_module_registration_hook(_note)

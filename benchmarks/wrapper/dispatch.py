"""Watching the operations that torch dispatches, collectives included."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch._ops import OpOverload
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode


class Watcher(TorchDispatchMode):
    """Calls `saw` after each operation on plain tensors. One on DTensors is seen as the local ones it becomes."""

    def __torch_dispatch__(self, op: OpOverload, types: tuple, args: tuple = (), kwargs: dict | None = None) -> Any:
        if DTensor in types:
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        names = (argument.name for argument in op._schema.arguments)
        self.saw(op, dict(zip(names, args, strict=False)) | (kwargs or {}), result)
        return result

    def saw(self, op: OpOverload, arguments: dict[str, Any], result: Any) -> None:
        raise NotImplementedError


def tensors(value: Any) -> Iterator[Tensor]:
    """The tensors with memory of their own in nested lists and dictionaries."""
    if isinstance(value, DTensor):
        yield value._local_tensor
    elif isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors(item)


def written(op: OpOverload, arguments: dict[str, Any]) -> list[Tensor]:
    """The arguments that `op` changes in place. Collectives do not declare theirs."""
    names = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    return list(tensors([arguments.get(name) for name in names]))


def is_collective(op: OpOverload) -> bool:
    """Sends and receives count too."""
    return "c10d" in op.namespace and op._opname not in ("wait_tensor", "_wrap_tensor_autograd")

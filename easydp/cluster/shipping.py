"""Python objects on their way between processes, including code that a script or a notebook cell defines.

cloudpickle carries such code by value. `torch.save` around it keeps tensors that share memory shared, and lets
them arrive on the CPU.
"""

import io
import linecache
import marshal
import os
import pickle
import sys
from collections.abc import Sequence
from types import CodeType, FunctionType, SimpleNamespace
from typing import IO, Any

import cloudpickle
import torch

Code = Sequence[type | FunctionType]
"""The classes and functions in a shipment, in an order that both ends know."""


def send(value: object, file: IO[bytes]) -> Code:
    """Write `value` for a process that has not run this one's `__main__`."""
    code: list[type | FunctionType] = []
    sources: dict[str, list[str]] = {}

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, obj: object) -> Any:
            if isinstance(obj, CodeType):
                if obj.co_filename not in sources and not os.access(obj.co_filename, os.R_OK):
                    sources[obj.co_filename] = linecache.getlines(obj.co_filename)
                return marshal.loads, (marshal.dumps(obj),)  # cloudpickle drops the file's name, which tracebacks need
            reduced = super().reducer_override(obj)
            if reduced is not NotImplemented and isinstance(obj, type | FunctionType):
                code.append(obj)
            return reduced

    # Pickling `value` fills the other two before their turn comes.
    _save((value, code, sources), file, Pickler)
    return code


def receive(file: Any) -> tuple[Any, Code]:
    """Read what `send` wrote, and make its code as usable as it was at home."""
    value, code, sources = _load(file, pickle.Unpickler)
    for obj in code:
        if obj.__module__ == "__main__" and obj.__qualname__.isidentifier():
            # Plain pickle finds classes by name: in `torch.save`, and in a batch from a DataLoader's worker.
            setattr(sys.modules["__main__"], obj.__qualname__, obj)
    for name, lines in sources.items():  # a cell has no file for a traceback to quote
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    return value, code


def reply(value: object, file: IO[bytes], code: Code = ()) -> None:
    """Write `value` for a process that has `code` and `__main__` already.

    Those go by reference. By value, cloudpickle would overwrite the methods of the reader's own classes with
    copies that no longer see the reader's global variables.
    """
    places = {id(obj): place for place, obj in enumerate(code)}

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, obj: object) -> Any:
            if id(obj) in places:
                return _original, (places[id(obj)],)
            if in_main(obj) and getattr(sys.modules["__main__"], getattr(obj, "__qualname__", ""), None) is obj:
                return NotImplemented
            return super().reducer_override(obj)

    _save(value, file, Pickler)


def read_reply(file: IO[bytes], code: Code = ()) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == (__name__, _original.__name__):
                return code.__getitem__
            return super().find_class(module, name)

    file.seek(0)
    return _load(file, Unpickler)


def reply_bytes(value: object, code: Code = ()) -> bytes:
    reply(value, file := io.BytesIO(), code)
    return file.getvalue()


def in_main(obj: object) -> bool:
    return isinstance(obj, type | FunctionType) and obj.__module__ == "__main__"


def _original(place: int) -> Any:
    raise pickle.UnpicklingError("Only read_reply knows which code this stands for.")


def _save(value: object, file: IO[bytes], pickler: type) -> None:
    module = SimpleNamespace(__name__="pickle", Pickler=pickler)
    torch.save(value, file, pickle_module=module, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    file.flush()


def _load(file: Any, unpickler: type) -> Any:
    module = SimpleNamespace(__name__="pickle", Unpickler=unpickler)
    return torch.load(file, map_location="cpu", pickle_module=module, weights_only=False)

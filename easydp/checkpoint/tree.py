"""Nested Python values as JSON. What JSON lacks is an object whose "$" names one of a few fixed kinds."""

import base64
import math
from collections import Counter, deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from torch import Tensor

from easydp.checkpoint.manifest import CheckpointError
from easydp.optim.state import Part, Stored

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_KINDS: dict[type, str] = {kind: name for name, kind in _COLLECTIONS.items()}

Store = Callable[[Tensor | Part, str], dict[str, Any]]
"""Takes a tensor and a key for it, and returns what stands for it in the JSON."""


def encode(value: Any, key: str, store: Store) -> Any:
    """`key` is the path to `value`, joined by "/"."""

    def inner(item: Any, name: object) -> Any:
        return encode(item, f"{key}/{quote(str(name), safe=' #:')}", store)

    def each(items: Any) -> list[Any]:
        return [inner(item, index) for index, item in enumerate(items)]

    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"$": "float", "text": str(value)}
    if isinstance(value, Tensor | Part | Stored):
        return {"$": "tensor", **store(value.whole() if isinstance(value, Stored) else value, key)}
    if kind is list:
        return each(value)
    if kind in _KINDS:
        return {"$": _KINDS[kind], "items": each(value)}
    if kind is deque:
        return {"$": "deque", "items": each(value), "most": value.maxlen}
    if isinstance(value, Mapping):
        if kind is not Counter and all(type(name) is str and name != "$" for name in value):
            return {name: inner(item, name) for name, item in value.items()}
        return {"$": "counter" if kind is Counter else "dict", "items": each(map(list, value.items()))}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        array = inner(torch.from_numpy(np.array(value, value.dtype.newbyteorder("="))), "array")
        return {"$": "array" if isinstance(value, np.ndarray) else "number", "tensor": array}
    if kind is bytes:
        return {"$": "bytes", "text": base64.b64encode(value).decode()}
    if isinstance(value, Path):
        return {"$": "path", "text": str(value)}
    if hasattr(value, "state_dict"):
        raise CheckpointError(
            f"{key} is a {kind.__name__} inside another value: give it a name of its own in the state."
        )
    raise CheckpointError(
        f"{key} is a {kind.__name__}, which a checkpoint cannot hold, as loading it would take code. Save numbers, "
        "text, tensors and arrays, in lists, tuples, sets and dicts, or give it state_dict and load_state_dict."
    )


def decode(node: Any, fetch: Callable[[dict[str, Any]], Any]) -> Any:
    """`fetch` takes what `store` returned."""
    if isinstance(node, list):
        return [decode(item, fetch) for item in node]
    if not isinstance(node, dict):
        return node
    if "$" not in node:
        return {name: decode(item, fetch) for name, item in node.items()}
    kind, items = node["$"], decode(node.get("items"), fetch)
    match kind:
        case "tensor":
            return fetch(node)
        case "float":
            return float(node["text"])
        case "dict":
            return dict(items)
        case "counter":
            return Counter(dict(items))
        case "deque":
            return deque(items, node["most"])
        case "array":
            return fetch(node["tensor"]).numpy()
        case "number":
            return fetch(node["tensor"]).numpy()[()]
        case "bytes":
            return base64.b64decode(node["text"])
        case "path":
            return Path(node["text"])
    if kind not in _COLLECTIONS:
        raise CheckpointError(f"The checkpoint holds a value of the unknown kind {kind!r}.")
    return _COLLECTIONS[kind](items)

"""Opens saved weights without reading them: the tensors are memory-mapped, and a rank touches only what it keeps."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from easydp.errors import UsageError
from easydp.wording import first_line

_INDEX = "model.safetensors.index.json"


def open_weights(path: Path, module: nn.Module) -> dict[str, Any]:
    """From a safetensors file, a folder of them, or a file of `torch.save`."""
    state: dict[str, Any] = {}
    for file in _files(path):
        state.update(_open(file))
    # safetensors holds a tied weight under one of its names only.
    names: dict[Tensor, list[str]] = {}
    for name, p in module.named_parameters(remove_duplicate=False):
        names.setdefault(p, []).append(name)
    for tied in names.values():
        if saved := [name for name in tied if name in state]:
            state.update({name: state[saved[0]] for name in tied if name not in saved})
    return state


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / _INDEX).is_file():
        try:
            return sorted({path / name for name in json.loads((path / _INDEX).read_bytes())["weight_map"].values()})
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{path / _INDEX} is not an index of weight files: {error!r}") from error
    files = sorted(path.glob("model.safetensors")) or sorted(path.glob("*.safetensors"))
    if not files:
        raise UsageError(f"{path} holds no .safetensors file: name the file of weights itself.")
    return files


def _open(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise UsageError(f"There is no file of weights at {file}.")
    try:
        with file.open("rb") as stream:
            is_safetensors = stream.read(9)[8:] == b"{"  # its JSON header follows a length of eight bytes
        state = load_file(file) if is_safetensors else torch.load(file, "cpu", weights_only=True, mmap=True)
    except Exception as error:
        raise UsageError(
            f"{file} cannot be read as safetensors or as a saved state dict: {first_line(error)}"
        ) from error
    if not isinstance(state, dict):
        raise UsageError(f"{file} holds a {type(state).__name__}, and not a state dict.")
    return state

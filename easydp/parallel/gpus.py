"""Which GPU each rank of a node gets, from the user's `gpus` or from torchrun's environment."""

import os
import warnings
from collections.abc import Iterable, Mapping, Set
from operator import index as as_index
from typing import Any

import torch

from easydp.errors import UsageError

Gpus = Iterable[int | str | torch.device] | str
"""Indices or UUIDs, one for each rank of a node, as a sequence or joined by commas. Empty means the CPU."""

CPU = torch.device("cpu")


def visible_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def resolve(gpus: Gpus) -> list[int]:
    """The index of each of `gpus`, counted within CUDA_VISIBLE_DEVICES."""
    indices: list[int] = []
    entries = _entries(gpus)
    for entry in entries:
        index = _index_of(entry, f"gpus={entries!r}")
        if index in indices:
            raise UsageError(f"gpus={entries!r} names GPU {index} twice, and each rank needs its own. {inventory()}")
        indices.append(index)
    return indices


def for_ranks(indices: list[int], local_ranks: int) -> list[int]:
    """The first of `indices`, one for each of `local_ranks`."""
    if len(indices) < local_ranks:
        raise UsageError(
            f"gpus={indices} is too few for the {local_ranks} ranks on this node: name one for each, or start fewer "
            f"ranks. (If they are on several nodes, set LOCAL_RANK and LOCAL_WORLD_SIZE.) {inventory()}"
        )
    if len(indices) > local_ranks:
        warnings.warn(
            f"gpus={indices} names more GPUs than this node has ranks, so only {indices[:local_ranks]} will be used. "
            f"To use them all, start the script with `torchrun --nproc-per-node {len(indices)}` or easydp.spawn.",
            stacklevel=2,
        )
    return indices[:local_ranks]


def chosen_device(gpus: Gpus, rank: int, world_size: int) -> torch.device:
    """This rank's entry of `gpus`. The whole list is checked, so that every rank of a node refuses alike."""
    indices = resolve(gpus)
    if not indices:
        return CPU
    local_rank = int(os.environ.get("LOCAL_RANK", rank))
    local_ranks = max(int(os.environ.get("LOCAL_WORLD_SIZE", world_size)), local_rank + 1)
    return torch.device("cuda", for_ranks(indices, local_ranks)[local_rank])


def default_device(rank: int, world_size: int) -> torch.device:
    """This rank's GPU when the user named none."""
    count = visible_count()
    if count == 0:
        return CPU
    if "LOCAL_RANK" not in os.environ or (world_size == 1 and os.environ["LOCAL_RANK"] == "0"):
        return torch.device("cuda", torch.cuda.current_device() or rank % count)
    # A scheduler may show each rank only its own card. torchrun by itself shows all its ranks the same ones.
    if count == 1 and ("CUDA_VISIBLE_DEVICES" in os.environ or "TORCHELASTIC_RUN_ID" not in os.environ):
        return torch.device("cuda", 0)
    local_rank = int(os.environ["LOCAL_RANK"])
    last = max(local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1)
    if last >= count:
        raise UsageError(
            f"LOCAL_RANK={last} has no GPU of its own: start no more ranks on this node than it has GPUs, "
            f"or pass gpus=[] to train on the CPU. {inventory()}"
        )
    return torch.device("cuda", local_rank)


def inventory() -> str:
    """The visible GPUs, for the end of an error message."""
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    within = "" if mask is None else f" (CUDA_VISIBLE_DEVICES={mask!r})"
    cards = [torch.cuda.get_device_properties(index) for index in range(visible_count())]
    if not cards:
        return f"No GPU is visible{within}: leave gpus unset, or pass gpus=[], to use the CPU."
    lines = [f"  {index}: {card.name} (GPU-{card.uuid})" for index, card in enumerate(cards)]
    return "\n".join([f"The visible GPUs{within} are:", *lines])


def _entries(gpus: Any) -> list:
    if isinstance(gpus, str):
        return [entry.strip() for entry in gpus.split(",")] if gpus.strip() else []
    if isinstance(gpus, int) and not isinstance(gpus, bool):
        first = list(range(gpus)) if 0 <= gpus <= 8 else f"range({gpus})"
        raise UsageError(
            f"gpus={gpus} could be an index or a count: write gpus=[{gpus}] for that GPU, "
            f"or gpus={first} for that many."
        )
    if isinstance(gpus, Set | Mapping) or not isinstance(gpus, Iterable):
        raise UsageError(f"gpus={gpus!r} is not a list of indices or UUIDs in rank order, such as gpus=[0, 1].")
    return list(gpus)


def _index_of(entry: Any, setting: str) -> int:
    if isinstance(entry, str | torch.device):
        text = str(entry).strip().removeprefix("cuda:")
        matches = [int(text)] if text.isdecimal() else _with_uuid(text)
    else:
        try:
            matches = [] if isinstance(entry, bool) else [as_index(entry)]
        except TypeError:
            matches = []
    if len(matches) > 1:
        raise UsageError(f"{setting}: {entry!r} starts the UUIDs of GPUs {matches}: give more of it. {inventory()}")
    if not matches or not 0 <= matches[0] < visible_count():
        raise UsageError(f"{setting}: {entry!r} is not the index or UUID of a visible GPU. {inventory()}")
    return matches[0]


def _with_uuid(text: str) -> list[int]:
    # nvidia-smi prints a UUID behind "GPU-" or "MIG-", and torch prints it bare.
    start = text.lower().removeprefix("gpu-").removeprefix("mig-")
    uuids = [str(torch.cuda.get_device_properties(index).uuid).lower() for index in range(visible_count())]
    return [index for index, uuid in enumerate(uuids) if start and uuid.startswith(start)]

"""How a model and the ranks are divided for full sharding."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from easydp.blocks import outermost, repeated_blocks
from easydp.errors import UsageError
from easydp.parallel.ranks import Ranks

Blocks = Iterable[nn.Module | type[nn.Module]]

_meshes: WeakKeyDictionary[dist.ProcessGroup, dict[int, DeviceMesh]] = WeakKeyDictionary()


def resolve_shard_size(ranks: Ranks, shard_size: int | str | None) -> int:
    """How many neighbouring ranks hold one copy of the weights between them."""
    if shard_size is None or ranks.world_size == 1:
        return ranks.world_size
    if shard_size == "node":
        if "LOCAL_WORLD_SIZE" not in os.environ:
            raise UsageError('shard_size="node" needs LOCAL_WORLD_SIZE, which torchrun sets: give a number of ranks.')
        shard_size = int(os.environ["LOCAL_WORLD_SIZE"])
    if type(shard_size) is not int or shard_size < 1 or ranks.world_size % shard_size:
        raise UsageError(f'shard_size={shard_size!r} must be "node", or a divisor of the {ranks.world_size} ranks.')
    return shard_size


def mesh_for(ranks: Ranks, shard_size: int) -> DeviceMesh:
    """Kept, since each new mesh of two dimensions opens new connections."""
    assert dist.group.WORLD is not None
    if dist.group.WORLD not in _meshes:  # a mesh keeps its group alive, destroyed or not
        _meshes.clear()
    made = _meshes.setdefault(dist.group.WORLD, {})
    if shard_size not in made:
        sizes = {"replicate": ranks.world_size // shard_size} if shard_size < ranks.world_size else {}
        sizes["shard"] = shard_size
        made[shard_size] = init_device_mesh(ranks.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return made[shard_size]


def choose_blocks(module: nn.Module, wanted: Blocks | None) -> dict[str, nn.Module]:
    """The modules that are gathered one at a time, by name. One that shares a weight stays with the rest."""
    names = {each: name for name, each in module.named_modules()}
    if wanted is None:
        chosen = set(repeated_blocks(module) or _listed(module))
    else:
        chosen = {match for each in wanted for match in _matches(each, names)}
    blocks = list(dict.fromkeys(outermost(module, chosen)))
    holders = Counter(p for block in blocks for p in block.parameters())
    holders.update(set(_outside(module, set(blocks))))
    return {names[b]: b for b in blocks if {holders[p] for p in b.parameters()} == {1}}


def unshardable(params: Sequence[nn.Parameter]) -> set[nn.Parameter]:
    """Of one block's parameters, those that FSDP2 cannot take, such as scalars and a second trainable dtype."""
    odd = {p for p in params if p.dim() == 0 or not p.numel() or p.is_complex() or p.dtype == torch.int16}
    sizes: Counter = Counter()
    for p in params:
        sizes[p.dtype] += p.numel() * (p.requires_grad and p not in odd)
    return odd | {p for p in params if p.requires_grad and p.dtype != sizes.most_common(1)[0][0]}


def _matches(wanted: object, modules: Iterable[nn.Module]) -> list[nn.Module]:
    if found := [m for m in modules if m is wanted or (isinstance(wanted, type) and isinstance(m, wanted))]:
        return found
    shown = type(wanted).__name__ + "(...)" if isinstance(wanted, nn.Module) else repr(wanted)
    raise UsageError(f"blocks= holds {shown}, which is neither a module of this model nor the class of one.")


def _listed(module: nn.Module) -> list[nn.Module]:
    """Where nothing repeats: the members of the outermost lists."""
    if isinstance(module, nn.Sequential | nn.ModuleList):
        return list(module.children())
    return [member for child in module.children() for member in _listed(child)]


def _outside(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Parameter]:
    yield from module.parameters(recurse=False)
    for child in module.children():
        if child not in blocks:
            yield from _outside(child, blocks)

"""easydp's storage for torch.distributed.checkpoint.

torch coordinates the ranks of a save, checks that their pieces fill each tensor exactly, and tells all of them of
one's failure. On loading, it works out which saved pieces hold the rows that a rank wants.
"""

import json
import os
import shutil
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.futures import Future

from easydp.checkpoint import files, folder, manifest
from easydp.checkpoint.files import Piece, TensorFile
from easydp.checkpoint.manifest import CheckpointError, Manifest

STATE = "state.json"


def write(
    path: Path,
    about: Manifest,
    entries: dict[str, Any],
    pieces: dict[str, Piece],
    group: dist.ProcessGroup | None,
    before: Callable[[], None] = lambda: None,
    after: Callable[[], None] = lambda: None,
) -> None:
    """Each rank passes its own `pieces`, and the `entries` that it knows. `before` and `after` run on rank 0.

    All write to rank 0's `path`, as ranks may have named it each by its own clock.
    """
    writer = _Writer(path, about, entries, pieces, before, after)
    _mute_warning_of_one_rank()
    try:
        dcp.save({}, storage_writer=writer, planner=_Pieces(pieces), process_group=group, no_dist=group is None)
    except dcp.CheckpointException as failure:
        rank, (cause, _) = min(failure.failures.items())
        shutil.rmtree(folder.hidden(path, "partial"), ignore_errors=True)
        if not isinstance(cause, Exception):
            raise cause from None
        why = cause.strerror if isinstance(cause, OSError) and cause.strerror else str(cause)
        why += " (all ranks must share the file system)" * (rank > 0 and isinstance(cause, FileNotFoundError))
        raise CheckpointError(
            f"The checkpoint {path} could not be written{f' by rank {rank}' * (group is not None)}: {why}. "
            "The earlier checkpoints are intact."
        ) from cause


class _Pieces(dcp.DefaultSavePlanner):
    def __init__(self, pieces: dict[str, Piece]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._pieces = pieces

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for key, piece in self._pieces.items():
            chunk = dcp.ChunkStorageMetadata(piece.offsets, piece.data.shape)
            data = TensorWriteData(chunk, TensorProperties(piece.data.dtype), piece.shape)
            items.append(dcp.WriteItem(MetadataIndex(key, piece.offsets), WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)


class _Storage:
    """What torch asks of any storage, and these have no use for."""

    def reset(self, checkpoint_id: str | os.PathLike | None = None) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike) -> bool:
        return False


class _Writer(_Storage, dcp.StorageWriter):
    def __init__(
        self,
        path: Path,
        about: Manifest,
        entries: dict[str, Any],
        pieces: dict[str, Piece],
        before: Callable[[], None],
        after: Callable[[], None],
    ) -> None:
        self._path, self._partial = path, folder.hidden(path, "partial")
        self._about, self._entries, self._pieces, self._before, self._after = about, entries, pieces, before, after

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        # Once the process group is gone torch has each rank save alone, and a part would pass for the whole.
        if len(plans) != self._about.world_size:
            raise CheckpointError("the process group was destroyed first, so call wait() before that")
        self._before()
        folder.begin(self._path)
        return [
            replace(plan, storage_data=self._partial / f"rank-{rank}.safetensors") for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future:
        pieces = {item.index.fqn: self._pieces[item.index.fqn] for item in plan.items}
        written = files.write(plan.storage_data, files.serialized(pieces))
        return _done([plan.storage_data.name, written, self._entries])

    def finish(self, metadata: dcp.Metadata, results: list[list[Any]]) -> None:
        entries: dict[str, Any] = {}
        listed = {}
        for name, written, theirs in results:
            listed[name] = written
            _merge(entries, theirs)
        listed[STATE] = files.write(self._partial / STATE, [json.dumps(entries, allow_nan=False).encode()])
        files.write(self._partial / manifest.NAME, [replace(self._about, files=listed).text().encode()])
        folder.publish(self._path)
        self._after()


def _merge(into: dict[str, Any], more: dict[str, Any]) -> None:
    for key, value in more.items():
        if isinstance(known := into.setdefault(key, value), dict) and known is not value:
            _merge(known, value)


def read_entries(path: Path) -> dict[str, Any]:
    return json.loads((path / STATE).read_bytes())


class Reader(_Storage, dcp.StorageReader):
    """A checkpoint that has been verified."""

    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, Manifest.read(path)
        self.entries = read_entries(path)
        self.tensors: dict[str, Any] = {}  # a TensorStorageMetadata for each key
        self._holders: dict[tuple[str, torch.Size | None], TensorFile] = {}
        for file in [TensorFile(path / name) for name in self.manifest.files if name != STATE]:
            for key, (dtype, offsets, sizes) in file.chunks.items():
                known = self.tensors.setdefault(key, dcp.TensorStorageMetadata(TensorProperties(dtype), sizes, []))
                known.chunks.append(dcp.ChunkStorageMetadata(offsets, sizes))
                known.size = torch.Size(
                    max(size, at + n) for size, at, n in zip(known.size, offsets, sizes, strict=True)
                )
                self._holders[key, offsets] = file

    def rows(self, key: str, wanted: slice = slice(None)) -> Tensor:
        """In new memory on the host."""
        saved = self.tensors[key]
        rows = range(saved.size[0])[wanted] if saved.size else range(0)
        shape = (len(rows), *saved.size[1:]) if saved.size else ()
        piece = Piece(torch.empty(shape, dtype=saved.properties.dtype, device="cpu"), saved.size, rows.start)
        _mute_warning_of_one_rank()
        try:
            if piece.data.numel():
                dcp.load({key: piece.data}, storage_reader=self, planner=_Rows(key, piece), no_dist=True)
        except dcp.CheckpointException as failure:
            raise failure.failures[0][0] from None
        return piece.data

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return dcp.Metadata(self.tensors)

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future:
        for item in plan.items:
            key, row = item.storage_index.fqn, item.storage_offsets[0] if item.storage_offsets else 0
            self._holders[key, item.storage_index.offset].read(key, row, planner.resolve_tensor(item))
        return _done(None)


class _Rows(dcp.DefaultLoadPlanner):
    def __init__(self, key: str, piece: Piece) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._key, self._piece = key, piece

    def create_local_plan(self) -> dcp.LoadPlan:
        saved: Any = self.metadata and self.metadata.state_dict_metadata[self._key]
        wanted = dcp.ChunkStorageMetadata(self._piece.offsets, self._piece.data.shape)
        return dcp.LoadPlan(create_read_items_for_chunk_list(self._key, saved, [wanted]))

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._piece.data


def _done(result: Any) -> Future:
    future: Future = Future()
    future.set_result(result)
    return future


def _mute_warning_of_one_rank() -> None:
    """torch warns even where `no_dist` is asked for. `catch_warnings` is not safe in a thread."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized", UserWarning)

"""The most memory that tensors take, by the allocator's own count. It shares nothing with the planner's ledger."""

import ctypes
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C._profiler import ProfilerActivity, ProfilerConfig, ProfilerState, RecordScope, _ExperimentalConfig
from torch.autograd import _disable_profiler, _enable_profiler, _prepare_profiler

_TOKEN_BYTES = 1021  # a prime, so that no other tensor at a token's address is likely to have its size

_left_alive: set[int] = set()  # addresses that earlier measurements put into the running total


class Peak:
    """The figures are set when the block ends."""

    def __init__(self) -> None:
        self.bytes = 0  # the most at any time
        self.held = 0  # at the end
        self.events = 0  # allocations and frees that the profiler recorded
        self._tokens: deque[tuple[int, int]] = deque()  # a token's address, and the bytes that it stands for

    def include_mapped(self, tensors: Iterable[Tensor]) -> None:
        """Also count CPU tensors that are mapped from a file, and so bypass the allocator, until they are freed."""
        storages = {tensor.untyped_storage() for tensor in tensors if tensor.is_cpu}
        for storage in storages:
            if not storage.resizable():
                # The token dies with the storage, which puts that moment in its place among the events.
                token = [torch.empty(_TOKEN_BYTES, dtype=torch.uint8)]
                self._tokens.append((token[0].data_ptr(), storage.nbytes()))
                weakref.finalize(storage, token.clear)

    def _replay(self, events: list[Any]) -> None:
        offset = events[0].alloc_size - events[0].total_allocated
        mapped: dict[int, int] = {}
        alive: set[int] = set()
        for event in events:
            address, size = event.ptr, event.alloc_size
            if size > 0:
                alive.add(address)
                if size == _TOKEN_BYTES and self._tokens and self._tokens[0][0] == address:
                    mapped[address] = self._tokens.popleft()[1] - size
                    offset += mapped[address]
            else:
                alive.discard(address)
                offset -= size if address in _left_alive else mapped.pop(address, 0)
            _left_alive.discard(address)
            self.held = event.total_allocated + offset
            if event is not events[-2]:  # the last reading takes a byte of its own
                self.bytes = max(self.bytes, self.held)
        _left_alive.update(alive)
        self.events = len(events)


@contextmanager
def allocator_peak(device: torch.device | str = "cpu") -> Iterator[Peak]:
    """Measures the tensors that are made inside the block. It cannot be nested, or used under another profiler.

    On a CPU, the running total covers every thread, but is read only when a profiled thread allocates or frees: a
    tensor that another thread makes and frees between two readings is missed, as is what a library takes from malloc
    itself. Leaving the block parses the events, which takes memory, so read the resident size inside it.
    On CUDA it is the rise of `max_memory_allocated`.
    """
    peak = Peak()
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated(device) - before
        peak.held = torch.cuda.memory_allocated(device) - before
        return
    with _counting_every_thread(), _memory_events() as events:
        _read_total()
        yield peak
        _read_total()
    peak._replay(events)


def _read_total() -> None:
    torch.empty(1, dtype=torch.uint8, device="cpu")


@contextmanager
def _counting_every_thread() -> Iterator[None]:
    """Otherwise a tensor that one of gloo's threads is the last to hold would stay in the total for good."""
    (library,) = (Path(torch.__file__).parent / "lib").glob("libc10.*")
    flag = ctypes.c_bool.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_report_cpu_memory_usage")
    before, flag.value = flag.value, True
    try:
        yield
    finally:
        flag.value = before


@contextmanager
def _memory_events() -> Iterator[list[Any]]:
    """`torch.profiler.profile(profile_memory=True)`, held to a scope that nothing enters, so it records no operator."""
    config = ProfilerConfig(ProfilerState.KINETO, False, True, False, False, False, _ExperimentalConfig())
    activities = {ProfilerActivity.CPU}
    _prepare_profiler(config, activities)
    _enable_profiler(config, activities, {RecordScope.LITE_INTERPRETER})
    events: list[Any] = []
    try:
        yield events
    finally:
        result = _disable_profiler()
    found = [event for event in _flattened(result.experimental_event_tree()) if event.name == "[memory]"]
    in_order = (event.extra_fields for event in sorted(found, key=lambda event: event.start_time_ns))
    events += [event for event in in_order if event.device.type == "cpu"]


def _flattened(events: list[Any]) -> Iterator[Any]:
    for event in events:
        yield event
        yield from _flattened(event.children)

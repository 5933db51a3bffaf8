"""One thread for work that needs the other ranks while training goes on, and a process group that is its alone."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

T = TypeVar("T")

THREAD_NAME = "easydp-background"
_TIMEOUT = timedelta(days=1)  # a rank waits here for the slowest disk

_thread: ThreadPoolExecutor | None = None
_groups: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = WeakKeyDictionary()


def submit(job: Callable[[dist.ProcessGroup | None], T]) -> Future[T]:
    """Every rank must submit the same jobs in the same order. Alone, a job is given no group."""
    global _thread
    group = None
    if dist.is_initialized() and dist.get_world_size() > 1 and (world := dist.group.WORLD) is not None:
        if world not in _groups:
            _groups[world] = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        group = _groups[world]
    _thread = _thread or ThreadPoolExecutor(1, THREAD_NAME)
    return _thread.submit(job, group)


def finish() -> None:
    """Wait for the jobs, and end the thread."""
    global _thread
    if _thread:
        _thread.shutdown()
        _thread = None

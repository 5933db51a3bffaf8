"""NCCL's manners on gloo. gloo starts a collective at once, which hides a buffer that is read or reused too early.

Here the calls that easydp makes under NCCL are queued, and each runs only when it, or a later one, is waited for.
"""

import dataclasses
from collections import deque
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch.distributed as dist

from easydp import _torch
from easydp.parallel import ranks, wrapper


class _Queued:
    def __init__(self, queue, call):
        self.queue, self.call = queue, call
        queue.append(self)

    def is_completed(self):
        return self not in self.queue

    def wait(self):
        while self in self.queue:
            self.queue.popleft().call()


@contextmanager
def late_collectives():
    """Yields the queue, which is empty whenever everything has been waited for."""
    queue = deque()
    like_nccl = dataclasses.replace(ranks.join(), backend="nccl", host_group=dist.new_group(backend="gloo"))

    def delayed(real):
        def call(*args, async_op=False, **kwargs):
            if any(arg is like_nccl.host_group for arg in args):
                return real(*args, async_op=async_op, **kwargs)
            work = _Queued(queue, lambda: real(*args, **kwargs))
            return work if async_op else work.wait()

        return call

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(wrapper, "join", lambda gpus: like_nccl))
        for home, names in (
            (dist, ("all_reduce", "reduce", "broadcast")),
            (_torch, ("reduce_scatter_single", "all_gather_single")),
        ):
            for name in names:
                stack.enter_context(mock.patch.object(home, name, delayed(getattr(home, name))))
        yield queue

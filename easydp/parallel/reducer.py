"""Turns per-parameter gradient hooks into collectives that every rank starts in the same order.

    backward   grad ready ... bucket complete -> pack, free .grad, start its reduction
               a little later                 -> wait for it, hand the share to the consumer
    its end    start the buckets that never completed, with zeros; learn which parameters any rank used

Nothing but reductions is sent between the first bucket and the last. A rank with unused parameters, or
with no batch at all, can therefore start them late without its order differing from the others'. A bucket
with a parameter that no rank used goes last in the next pass, so that it holds up no other.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from easydp import _torch
from easydp.parallel import buckets, collectives
from easydp.parallel.buckets import Bucket, Layout
from easydp.parallel.collectives import Pending
from easydp.parallel.ranks import Ranks

Consumer = Callable[[Bucket, Tensor, Sequence[bool]], None]
"""Takes a bucket, this rank's share of its summed gradient, and which of its parameters any rank used."""


class Reducer:
    """Averages gradients into `.grad`, or, once it has a consumer, frees them and hands over shares."""

    def __init__(self, ranks: Ranks, module: nn.Module) -> None:
        self.ranks = ranks
        self.module = module
        self.syncing = True
        self.unsynced = False  # gradients have been accumulated since the last reduction
        self._in_backward = False
        self.buckets: list[Bucket] = []
        self._order: list[int] = []  # in which the buckets start, the same on every rank
        self._layout: Layout = buckets.replicated
        self._consumer: weakref.WeakMethod[Consumer] | None = None
        self._frozen = list(module.parameters())
        self._handles: list[torch.utils.hooks.RemovableHandle] = []
        self._unread: Pending | None = None
        # The hooks refer to this object weakly, so dropping the wrapper frees it and removes them.
        weakref.finalize(self, _remove, self._handles)
        self._reset()
        self._adopt_unfrozen()

    @property
    def has_consumer(self) -> bool:
        return self._consumer is not None

    def hand_over(self, consumer: Consumer, layout: Layout) -> None:
        """From now on free each gradient, and give its reduced share to `consumer`, a bound method."""
        _remove(self._handles)
        self._consumer, self._layout = weakref.WeakMethod(consumer), layout
        self.buckets, self._order, self._frozen = [], [], list(self.module.parameters())
        self._adopt_unfrozen()

    def before_pass(self) -> None:
        if self._in_backward and not _torch.inside_backward():  # an error ended the last backward pass early
            for _, pending in self._in_flight:
                pending.wait()
            self._reset()
        self._adopt_unfrozen()

    def _adopt_unfrozen(self) -> None:
        """Give buckets to trainable parameters that have none. Older buckets stay, as state is laid out by them."""
        if self.ranks.world_size == 1 and not self.has_consumer:
            return
        params = [p for p in self._frozen if p.requires_grad]
        if not params:
            return
        self._frozen = [p for p in self._frozen if not p.requires_grad]
        for bucket in self._layout(self.ranks, params):
            hook = partial(_on_gradient, weakref.ref(self), len(self.buckets))
            self._handles += [p.register_post_accumulate_grad_hook(hook) for p in bucket.params]
            self._order.append(len(self.buckets))
            self.buckets.append(bucket)
        self._reset()

    def on_gradient(self, index: int) -> None:
        if not self.syncing:
            self.unsynced = True
            return
        if not self._in_backward:
            self._in_backward = True
            _torch.after_backward(self.finish)
        if index in self._used:
            raise RuntimeError(
                "A parameter got a second gradient after its first had been reduced, as happens when reentrant "
                "checkpointing shares a weight: pass use_reentrant=False to checkpoint()."
            )
        self._missing[index] -= 1
        if self._missing[index] == 0:
            while len(self._used) < len(self.buckets) and self._missing[self._order[len(self._used)]] <= 0:
                self._start_next()

    def finish(self) -> None:
        """Reduce whatever has not been. It ends every backward pass; a rank that ran none calls it itself."""
        if not self.buckets:
            return
        indices = range(len(self.buckets))
        try:
            while len(self._used) < len(self.buckets):
                self._start_next()
            used = collectives.any_rank(self.ranks, [flag for i in indices for flag in self._used[i]])
            while self._in_flight:
                self._complete_oldest()
            if self._undecided:
                flags = iter(used.wait().tolist())
                by_bucket = [[bool(next(flags)) for _ in bucket.params] for bucket in self.buckets]
                for index, share in self._undecided:
                    self._deliver(self.buckets[index], share, by_bucket[index])
                self._order = sorted(indices, key=lambda i: not all(by_bucket[i]))
            else:
                # Having used every parameter, this rank knows the answer, and need not wait for other hosts.
                if self._unread is not None:
                    self._unread.wait()
                self._unread, self._order = used, list(indices)
        finally:
            self._reset()

    def _reset(self) -> None:
        self.unsynced = self._in_backward = False
        self._missing: list[int] = [len(bucket.params) for bucket in self.buckets]
        self._used: dict[int, list[bool]] = {}  # for each bucket started so far, which gradients this rank had
        self._in_flight: deque[tuple[int, Pending]] = deque()
        self._in_flight_bytes = 0
        self._undecided: list[tuple[int, Tensor]] = []

    @torch.no_grad()
    def _start_next(self) -> None:
        index = self._order[len(self._used)]
        bucket = self.buckets[index]
        self._used[index] = [p.grad is not None for p in bucket.params]
        flat = bucket.pack([torch.zeros_like(p) if p.grad is None else p.grad for p in bucket.params])
        for p in bucket.params:
            p.grad = None
        self._in_flight.append((index, bucket.reduce(flat)))
        self._in_flight_bytes += bucket.nbytes
        # The newest reduction always stays in flight, to overlap the backward work that comes next.
        while self._in_flight_bytes > buckets.BUCKET_BYTES and len(self._in_flight) > 1:
            self._complete_oldest()

    @torch.no_grad()
    def _complete_oldest(self) -> None:
        index, pending = self._in_flight.popleft()
        self._in_flight_bytes -= self.buckets[index].nbytes
        if all(self._used[index]):
            self._deliver(self.buckets[index], pending.wait(), self._used[index])
        else:
            self._undecided.append((index, pending.wait()))

    def _deliver(self, bucket: Bucket, share: Tensor, used: Sequence[bool]) -> None:
        if self._consumer is None:
            grads = bucket.unpack(share.div_(self.ranks.world_size))
            for p, grad, was_used in zip(bucket.params, grads, used, strict=True):
                p.grad = grad if was_used else None
        elif consumer := self._consumer():
            consumer(bucket, share, used)
        else:
            raise RuntimeError("The optimizer that prepare_optimizer returned is gone: keep it, and step that one.")


def _on_gradient(reducer: weakref.ref[Reducer], index: int, _param: Tensor) -> None:
    if live := reducer():
        live.on_gradient(index)


def _remove(handles: list[torch.utils.hooks.RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()

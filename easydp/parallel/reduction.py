"""One backward pass's collectives, which every rank starts in the same order.

    backward   grad ready ... bucket complete -> pack, free .grad, start its reduction
               a little later                 -> wait for it, hand the share to the optimizer that claims it
    its end    start the buckets that never completed, with zeros; learn which parameters any rank used;
               send what no bucket carried (sparse gradients, second ones); put unclaimed averages in .grad

Nothing but reductions is sent between the first bucket and the last. A rank with unused parameters, or
with no batch at all, can therefore start them late without its order differing from the others'. A bucket
with a parameter that no rank used goes last in the next pass, so that it holds up no other.
"""

from collections import deque

import torch
from torch import Tensor

from easydp import _torch
from easydp.memory import replay
from easydp.parallel import buckets, collectives, sparse
from easydp.parallel.buckets import Bucket
from easydp.parallel.collectives import Pending
from easydp.parallel.plan import Plan

_SPARSE, _DENSE = 1, 2  # kinds of gradient that no bucket carried; dense wins where ranks differ

_SECOND_GRADIENT = (
    "A parameter got a second gradient in one backward(), as a shared weight does under reentrant checkpointing"
)


class Reduction:
    def __init__(self, plan: Plan, reduce_dtype: torch.dtype | None, users: dict[int, int]) -> None:
        self.task = _torch.backward_id()
        self._plan, self._ranks, self._reduce_dtype = plan, plan.ranks, reduce_dtype
        self._users = users  # of the weights' storages, before the forward pass
        self._with_graph = _torch.inside_backward() and torch.is_grad_enabled()  # create_graph=True
        self._arrived: set[int] = set()
        self._missing: dict[Bucket, int] | None = None  # gradients that each bucket waits for, once all are laid out
        self._used: dict[Bucket, list[bool]] = {}  # for each bucket started, which gradients this rank had
        self._in_flight: deque[tuple[Bucket, Pending]] = deque()  # claimed buckets
        self._averaging: deque[tuple[Bucket, Pending]] = deque()  # the others, whose memory becomes `.grad`
        self._held: dict[Bucket, Tensor] = {}  # shares that wait for the end
        self._left_over: set[int] = set()
        self._graphs: dict[Tensor, Tensor] = {}
        self._alone: dict[Tensor, Tensor] = {}  # averages that came in no bucket

    @property
    def all_started(self) -> bool:
        return self._missing is not None and len(self._used) == len(self._plan.order)

    def arrive(self, index: int) -> bool:
        """Count a parameter's gradient. Returns whether a bucket may now be ready."""
        bucket = self._plan.bucket_of.get(index)
        if index in self._arrived:
            if (claim := self._plan.claims.get(self._plan.params[index])) and claim.at_once:
                raise RuntimeError(
                    f"{_SECOND_GRADIENT}, and in_backward updates it by the first: pass use_reentrant=False to "
                    "checkpoint(), or turn in_backward off."
                )
            if bucket in self._used:
                self._left_over.add(index)
            return False
        self._arrived.add(index)
        if self._missing is None or bucket is None:
            return self._missing is None
        self._missing[bucket] -= 1
        return not self._missing[bucket]

    @torch.no_grad()
    def advance(self, flush: bool) -> None:
        """Start the next buckets: those that are ready, or all."""
        if self._missing is None:
            self._plan.complete()
            self._missing = {bucket: len(members - self._arrived) for bucket, members in self._plan.members.items()}
        for bucket in self._plan.order[len(self._used) :]:
            if self._missing[bucket] and not flush:
                return
            # One reduction stays in flight while backward goes on. Making room before packing bounds the memory.
            while self._in_flight and sum(b.nbytes for b, _ in self._in_flight) + bucket.nbytes > buckets.BUCKET_BYTES:
                self._complete(*self._in_flight.popleft())
            queue = self._in_flight if bucket in self._plan.claim_of else self._averaging
            queue.append((bucket, self._start(bucket)))

    def tell(self, must_read: bool, reentrant: bool) -> tuple[Pending, bool]:
        """Start telling the other hosts what this rank used and has left over. Returns whether to read their answer.

        A rank that used every parameter, once, knows the answer, and need not wait for other hosts.
        """
        plan, count = self._plan, len(self._plan.params)
        codes = bytearray(b"\1" * count + b"\0" * count)
        partly_used = [bucket for bucket, used in self._used.items() if not all(used)]
        for bucket in partly_used:
            for p, used in zip(bucket.params, self._used[bucket], strict=True):
                codes[plan.index[p]] = used
        for i in self._left_over | plan.loose:
            if (grad := plan.params[i].grad) is not None:
                codes[count + i] = _SPARSE if grad.is_sparse else _DENSE
        reads = bool(must_read or reentrant or partly_used or self._left_over or plan.loose)
        return collectives.any_rank(self._ranks, codes + bytes([reentrant, not reads])), reads

    @torch.no_grad()
    def drain(self) -> None:
        for queue in (self._in_flight, self._averaging):
            while queue:
                self._complete(*queue.popleft())

    @torch.no_grad()
    def read(self, answer: Pending) -> bool:
        """Act on what `tell` exchanged. Returns whether any rank has seen a reentrant backward pass."""
        *codes, reentrant, unheard = answer.wait().tolist()
        plan, count = self._plan, len(self._plan.params)
        left = {i: kind for i, kind in enumerate(codes[count:]) if kind}
        if left and unheard:
            raise RuntimeError(
                f"{_SECOND_GRADIENT}, or a sparse gradient. That began on some ranks only, in the middle of training, "
                "and the others have gone on: pass use_reentrant=False to checkpoint(), or do the same on every rank."
            )
        again: dict[Bucket, None] = {}
        for i, kind in left.items():
            p = plan.params[i]
            if i in plan.loose or (kind == _SPARSE and p not in plan.claims):
                self._alone[p] = sparse.take_average(self._ranks, p, dense=kind == _DENSE)
            else:
                again[plan.bucket_of[i]] = None
        for bucket in again:
            share = self._start(bucket).wait().to(bucket.params[0].dtype)
            self._held[bucket] = share.add_(self._held[bucket]) if bucket in self._held else share
        for bucket, used in self._used.items():
            if not all(used):
                used[:] = [bool(codes[plan.index[p]]) for p in bucket.params]
        return bool(reentrant)

    @torch.no_grad()
    def deliver(self) -> None:
        """Hand over all that has waited for the end."""
        self._plan.order = sorted(self._plan.members, key=lambda bucket: not all(self._used[bucket]))
        for bucket in list(self._held):
            share, used = self._held.pop(bucket), self._used[bucket]
            if claim := self._plan.claim_of.get(bucket):
                claim.deliver(bucket, share, used)
                continue
            grads = bucket.unpack(share.div_(self._ranks.world_size))
            for p, grad, was_used in zip(bucket.params, grads, used, strict=True):
                if was_used:
                    p.grad = grad
        for p, average in self._alone.items():
            p.grad = average if p.grad is None else p.grad + average
        with torch.enable_grad():
            for p, own in self._graphs.items():
                # The average's value with this rank's graph: averaging the next backward pass then makes it exact.
                assert p.grad is not None
                p.grad = p.grad + (own - own.detach())

    def abandon(self) -> None:
        """After an error: let the collectives end before their memory is reused."""
        for _, pending in (*self._in_flight, *self._averaging):
            pending.wait()

    def _start(self, bucket: Bucket) -> Pending:
        claim = self._plan.claim_of.get(bucket)
        grads, used = [], []
        for p in bucket.params:
            grad, p.grad = p.grad, None
            if grad is not None and grad.is_sparse:
                if claim is None:
                    self._left_over.add(self._plan.index[p])
                    grad, p.grad = None, grad
                else:
                    grad = grad.to_dense()
            if self._with_graph and grad is not None and claim is None:
                self._graphs[p], grad = grad, grad.clone()
            used.append(grad is not None)
            grads.append(torch.zeros_like(p) if grad is None else grad)
        self._used.setdefault(bucket, used)
        brief = claim is not None and claim.at_once
        flat = bucket.pack(grads, brief)
        del grads
        if self._reduce_dtype and flat.is_floating_point() and self._ranks.world_size > 1:
            flat = flat.to(self._reduce_dtype)
        return bucket.reduce(flat, brief)

    def _complete(self, bucket: Bucket, pending: Pending) -> None:
        share = pending.wait().to(bucket.params[0].dtype)
        claim = self._plan.claim_of.get(bucket)
        if claim and all(self._used[bucket]) and not (claim.at_once and self._still_needed(bucket)):
            claim.deliver(bucket, share, self._used[bucket])
        else:
            self._held[bucket] = share

    def _still_needed(self, bucket: Bucket) -> bool:
        """A weight that was also used detached has its gradient while the graph still holds a view of it.

        A block that has yet to be recomputed holds no such view, and will read the weight itself.
        """
        if replay.will_read(bucket.params):
            return True
        return any(count > self._users.get(key, count) for key, count in _torch.storage_users(bucket.params).items())

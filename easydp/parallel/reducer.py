"""Turns per-parameter gradient hooks into collectives that every rank starts in the same order.

    backward   grad ready ... bucket complete -> pack, free .grad, start its reduction
               a little later                 -> wait for it, hand the share to the optimizer that claims it
    its end    start the buckets that never completed, with zeros; learn which parameters any rank used;
               send what no bucket carried (sparse gradients, second ones); put unclaimed averages in .grad

Nothing but reductions is sent between the first bucket and the last. A rank with unused parameters, or
with no batch at all, can therefore start them late without its order differing from the others'. A bucket
with a parameter that no rank used goes last in the next pass, so that it holds up no other.
"""

import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from easydp import _torch
from easydp.parallel import buckets, collectives, graph, sparse
from easydp.parallel.backward import line_for
from easydp.parallel.buckets import Bucket
from easydp.parallel.buffers import Buffers
from easydp.parallel.claims import Claim
from easydp.parallel.collectives import Pending
from easydp.parallel.plan import Plan
from easydp.parallel.ranks import Ranks

_SPARSE, _DENSE = 1, 2  # kinds of gradient that no bucket carried; dense wins where ranks differ

SECOND_GRADIENT = (
    "A parameter got a second gradient in one backward(), as a shared weight does under reentrant checkpointing"
)


@dataclass
class _Pass:
    """What has happened since this model's backward pass began."""

    task: int = -1
    with_graph: bool = False  # create_graph=True
    arrived: set[int] = field(default_factory=set)
    missing: dict[Bucket, int] | None = None  # gradients that each bucket waits for, once the plan is whole
    used: dict[Bucket, list[bool]] = field(default_factory=dict)  # for each bucket started, those this rank had
    in_flight: deque[tuple[Bucket, Pending]] = field(default_factory=deque)  # claimed buckets
    averaging: deque[tuple[Bucket, Pending]] = field(default_factory=deque)  # the others, whose memory is the `.grad`
    held: dict[Bucket, Tensor] = field(default_factory=dict)  # shares that wait for the end
    left_over: set[int] = field(default_factory=set)
    graphs: dict[Tensor, Tensor] = field(default_factory=dict)


class Reducer:
    """Averages gradients into `.grad`, or, for claimed parameters, frees them and hands over shares."""

    def __init__(self, ranks: Ranks, module: nn.Module, reduce_dtype: torch.dtype | None = None) -> None:
        self.ranks = ranks
        self.module = module
        self.reduce_dtype = reduce_dtype
        self.syncing = True
        self.unsynced = False  # gradients have been accumulated since the last reduction
        self.passes = 0  # that were reduced
        self.buffer_source = 0
        self.additions_seen = -1
        self.plan = Plan(ranks)
        self.line = line_for(ranks.world_size)
        self._pass: _Pass | None = None
        self._task = -1
        self._aside: dict[Tensor, Tensor | None] | None = None  # see `mute`
        self._users: dict[int, int] = {}  # of the weights' storages, before the step's first forward pass
        self._users_at = -1
        self._reentrant = False
        self._unread: Pending | None = None
        self._handles: list[RemovableHandle] = []
        # The hooks refer to this object weakly, so dropping the wrapper frees it and removes them.
        self.close = weakref.finalize(self, _remove, self._handles)
        self.adopt()

    @property
    def buckets(self) -> list[Bucket]:
        return self.plan.buckets

    @property
    def muted(self) -> bool:
        return self._aside is not None

    def ordered(self, some: Container[Bucket]) -> list[Bucket]:
        """In an order that every rank agrees on."""
        return [bucket for bucket in self.buckets if bucket in some]

    def known(self) -> set[Tensor]:
        """The parameters that are or could become trainable."""
        return set(self.plan.params)

    def unknown(self) -> list[Tensor]:
        return [p for p in self._own_parameters() if p not in self.plan.index and graph.can_train(p)]

    def stays_in_grad(self, param: Tensor, needs_sparse: bool) -> bool:
        """Shares are dense, so no optimizer can claim a sparse gradient."""
        return needs_sparse or self.plan.index.get(param) in self.plan.loose

    def adopt(self) -> None:
        """Take on the module's parameters and buffers that are new."""
        self.plan.add(self._own_parameters(), sparse.sparse_tables(self.module))
        self._buffers = Buffers(self.ranks, self.module)
        self._hook()

    def claim(self, params: Iterable[Tensor], claim: Claim | None) -> None:
        """From now on the gradients of `params` go to `claim`, or with None to `.grad`."""
        self.plan.claim(params, claim)
        self._users_at = -1
        self._hook()

    def discard(self) -> None:
        """The part of `zero_grad` that is not in `.grad`."""
        self.unsynced = False
        for claim in set(self.plan.claims.values()):
            if consumer := claim.consumer():
                consumer.discard()

    def unwrap(self, device: torch.device | str) -> None:
        self.close()
        for bucket in self.plan.buckets:
            bucket.separate()

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A forward pass. Hooks alone would do, but from here the backward pass can be foreseen."""
        if torch.compiler.is_compiling() or not self._handles or not torch.is_grad_enabled():
            return function(*args, **kwargs)
        if self._users_at != self.passes:
            self._users_at, self._users = self.passes, _torch.storage_users(self.plan.updated_at_once)
        output = function(*args, **kwargs)
        self._foresee(output)
        return output

    def mute(self) -> Callable[[], None]:
        """Treat every parameter as unused, until the returned function is called."""
        self._aside = aside = {}

        def set_aside(p: Tensor, _grad: Tensor) -> None:
            aside[p], p.grad = p.grad, None

        trainable = [p for p in self.plan.params if p.requires_grad and self._handles]
        handles = [p.register_hook(partial(set_aside, p)) for p in trainable]

        def unmute() -> None:
            _remove(handles)
            for p, grad in aside.items():  # `autograd.grad` takes a gradient without accumulating it
                p.grad = grad
            self._aside = None

        return unmute

    def stand_in(self) -> None:
        """Do what the end of a backward pass does, without one."""
        if self._handles:
            self._begin()
            self.flush()
            self.finish()

    def before_step(self, had_pass: bool) -> None:
        if not had_pass:
            self.stand_in()

    def _own_parameters(self) -> Iterable[Tensor]:
        return self.module.parameters()

    def _hook(self) -> None:
        """Alone and with nothing claimed, there is nothing to do, and so no hook."""
        _remove(self._handles)
        if self.close.alive and (self.ranks.world_size > 1 or self.plan.claims):
            weak = weakref.ref(self)
            self._handles += [
                graph.hook_gradient(p, partial(_on_gradient, weak, i)) for p, i in self.plan.index.items()
            ]

    def _foresee(self, output: object) -> None:
        nodes = graph.output_nodes(output)
        if nodes and self.plan.incomplete:
            self.plan.expected = graph.ready_order(self.plan.params, nodes)
        for node in nodes:
            node.register_prehook(partial(_on_output, weakref.ref(self)))

    def on_output(self) -> None:
        """A rank that goes on to use none of the parameters must still take part."""
        if self.syncing and _torch.backward_accumulates() and any(p.requires_grad for p in self.plan.params):
            self._enter()

    def on_gradient(self, index: int, param: Tensor) -> None:
        if self._aside is not None and param in self._aside:
            param.grad = self._aside.pop(param)
        if not self.syncing:
            self.unsynced = True
            return
        state = self._pass if self._pass and _torch.backward_id() == self._task else self._enter()
        bucket = self.plan.bucket_of.get(index)
        if index in state.arrived:
            if (claim := self.plan.claims.get(param)) and claim.at_once:
                raise RuntimeError(
                    f"{SECOND_GRADIENT}, and in_backward updates it by the first: pass use_reentrant=False to "
                    "checkpoint(), or turn in_backward off."
                )
            if bucket in state.used:
                state.left_over.add(index)
            return
        state.arrived.add(index)
        if state.missing is not None:
            if bucket is None:
                return
            state.missing[bucket] -= 1
            if state.missing[bucket]:
                return
        if self.line.has_turn(self):
            self._advance(state, flush=False)

    def _enter(self) -> _Pass:
        self._task = _torch.backward_id()
        if self._pass is None or not self.line.holds(self):
            self.line.enter(self)
            return self._begin()
        self._reentrant |= self._task != self._pass.task
        return self._pass

    def _begin(self) -> _Pass:
        if self._pass is not None:  # an error ended the last backward pass early
            for _, pending in (*self._pass.in_flight, *self._pass.averaging):
                pending.wait()
        self._pass = _Pass(self._task, with_graph=_torch.inside_backward() and torch.is_grad_enabled())
        return self._pass

    @property
    def all_started(self) -> bool:
        state = self._pass
        return state is not None and state.missing is not None and len(state.used) == len(self.plan.order)

    def flush(self) -> None:
        assert self._pass is not None
        self._advance(self._pass, flush=True)

    @torch.no_grad()
    def _advance(self, state: _Pass, flush: bool) -> None:
        if state.missing is None:
            self.plan.complete()
            state.missing = {b: len(members - state.arrived) for b, members in self.plan.members.items()}
        for bucket in self.plan.order[len(state.used) :]:
            if state.missing[bucket] and not flush:
                return
            # One reduction stays in flight while backward goes on. Making room before packing bounds the memory.
            while state.in_flight and sum(b.nbytes for b, _ in state.in_flight) + bucket.nbytes > buckets.BUCKET_BYTES:
                self._complete(state, *state.in_flight.popleft())
            queue = state.in_flight if bucket in self.plan.claim_of else state.averaging
            queue.append((bucket, self._start(state, bucket)))

    def _start(self, state: _Pass, bucket: Bucket) -> Pending:
        claim = self.plan.claim_of.get(bucket)
        grads, used = [], []
        for p in bucket.params:
            grad, p.grad = p.grad, None
            if grad is not None and grad.is_sparse:
                if claim is None:
                    state.left_over.add(self.plan.index[p])
                    grad, p.grad = None, grad
                else:
                    grad = grad.to_dense()
            if state.with_graph and grad is not None and claim is None:
                state.graphs[p], grad = grad, grad.clone()
            used.append(grad is not None)
            grads.append(torch.zeros_like(p) if grad is None else grad)
        brief = claim is not None and claim.at_once
        flat = bucket.pack(grads, brief)
        del grads
        if self.reduce_dtype and flat.is_floating_point() and self.ranks.world_size > 1:
            flat = flat.to(self.reduce_dtype)
        state.used.setdefault(bucket, used)
        return bucket.reduce(flat, brief)

    def _complete(self, state: _Pass, bucket: Bucket, pending: Pending) -> None:
        share = pending.wait().to(bucket.params[0].dtype)
        claim = self.plan.claim_of.get(bucket)
        if claim and all(state.used[bucket]) and not (claim.at_once and self._still_needed(bucket)):
            claim.deliver(bucket, share, state.used[bucket])
        else:
            state.held[bucket] = share

    def _still_needed(self, bucket: Bucket) -> bool:
        """A weight that was also used detached has its gradient while the graph still holds a view of it."""
        return any(count > self._users.get(key, count) for key, count in _torch.storage_users(bucket.params).items())

    @torch.no_grad()
    def finish(self) -> None:
        state, plan = self._pass, self.plan
        assert state is not None
        flags = bytearray(b"\1" * len(plan.params) + b"\0" * len(plan.params))
        unused = [p for b, used in state.used.items() if not all(used) for p, u in zip(b.params, used) if not u]  # noqa: B905
        for p in unused:
            flags[plan.index[p]] = 0
        for i in state.left_over | plan.loose:
            if (grad := plan.params[i].grad) is not None:
                flags[len(plan.params) + i] = _SPARSE if grad.is_sparse else _DENSE
        # A rank that used every parameter, once, knows the answer, and need not wait for other hosts.
        reads = bool(unused or state.left_over or plan.loose or self._reentrant or not self.passes)
        answer = collectives.any_rank(self.ranks, flags + bytes([self._reentrant, not reads]))
        self._buffers.copy_from(self.buffer_source)
        for queue in (state.in_flight, state.averaging):
            while queue:
                self._complete(state, *queue.popleft())

        averages: dict[Tensor, Tensor] = {}
        if reads:
            *codes, reentrant, unheard = answer.wait().tolist()
            self._reentrant = bool(reentrant)
            averages = self._send_left_over(state, codes[len(plan.params) :], unheard)
            state.used |= {
                b: [bool(codes[plan.index[p]]) for p in b.params] for b, u in state.used.items() if not all(u)
            }
        else:
            if self._unread is not None:
                self._unread.wait()
            self._unread = answer
        plan.order = sorted(plan.members, key=lambda bucket: not all(state.used[bucket]))
        self._pass, self.unsynced, self.passes = None, False, self.passes + 1
        while state.held:
            bucket = next(iter(state.held))
            self._deliver(bucket, state.held.pop(bucket), state.used[bucket])
        _add_to_grads(averages, state.graphs)

    def _send_left_over(self, state: _Pass, kinds: list[int], unheard: bool) -> dict[Tensor, Tensor]:
        """Second gradients join their buckets' shares. Returns the averages of those that travel alone."""
        left = {i: kind for i, kind in enumerate(kinds) if kind}
        if left and unheard:
            raise RuntimeError(
                f"{SECOND_GRADIENT}, or a sparse gradient. That began on some ranks only, in the middle of training, "
                "and the others have gone on: pass use_reentrant=False to checkpoint(), or do the same on every rank."
            )
        alone = {i: kind for i, kind in left.items() if i in self.plan.loose or self._unclaimed_sparse(i, kind)}
        params = self.plan.params
        averages = {params[i]: sparse.take_average(self.ranks, params[i], k == _DENSE) for i, k in alone.items()}
        for bucket in dict.fromkeys(self.plan.bucket_of[i] for i in left if i not in alone):
            share = self._start(state, bucket).wait().to(bucket.params[0].dtype)
            state.held[bucket] = share.add_(state.held[bucket]) if bucket in state.held else share
        return averages

    def _unclaimed_sparse(self, index: int, kind: int) -> bool:
        return kind == _SPARSE and self.plan.params[index] not in self.plan.claims

    def _deliver(self, bucket: Bucket, share: Tensor, used: list[bool]) -> None:
        if claim := self.plan.claim_of.get(bucket):
            claim.deliver(bucket, share, used)
            return
        for p, grad, was_used in zip(
            bucket.params, bucket.unpack(share.div_(self.ranks.world_size)), used, strict=True
        ):
            if was_used:
                p.grad = grad


def _add_to_grads(averages: dict[Tensor, Tensor], graphs: dict[Tensor, Tensor]) -> None:
    for p, average in averages.items():
        p.grad = average if p.grad is None else p.grad + average
    with torch.enable_grad():
        for p, own in graphs.items():
            # The average's value with this rank's graph: averaging the next backward pass then makes it exact.
            assert p.grad is not None
            p.grad = p.grad + (own - own.detach())


def _on_gradient(reducer: weakref.ref[Reducer], index: int, param: Tensor) -> None:
    if live := reducer():
        live.on_gradient(index, param)


def _on_output(reducer: weakref.ref[Reducer], _grads: object) -> None:
    if (live := reducer()) and live.close.alive:
        live.on_output()


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()

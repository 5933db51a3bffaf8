"""Which parameter travels in which bucket, and in what order. Every rank comes to the same plan."""

from collections.abc import Container, Iterable, Mapping

from torch import Tensor

from easydp.parallel import buckets, collectives, graph
from easydp.parallel.buckets import Bucket
from easydp.parallel.claims import Claim
from easydp.parallel.ranks import Ranks


class Plan:
    """Parameters get their buckets in the first backward pass in which they are trainable, as its order is known then.

    A bucket is never laid out again while its claim lasts, because the optimizer's state is cut to fit it.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.params: list[Tensor] = []
        self.index: dict[Tensor, int] = {}  # in `params`
        self.claims: dict[Tensor, Claim] = {}
        self.updated_at_once: list[Tensor] = []
        self.loose: set[int] = set()  # in no bucket: their gradients are sparse
        self.expected: list[int] = []  # the order of the gradients, as this rank's last forward pass foretold it
        self.members: dict[Bucket, set[int]] = {}  # in the order that backward completes them
        self.order: list[Bucket] = []  # in which they start
        self.bucket_of: dict[int, Bucket] = {}
        self.claim_of: dict[Bucket, Claim] = {}
        self.stages: list[list[Tensor]] = []  # parameters that were laid out at one time, in the order they were
        self._unplaced: list[Tensor] = []

    @property
    def buckets(self) -> list[Bucket]:
        return list(self.members)

    @property
    def incomplete(self) -> bool:
        return any(p.requires_grad for p in self._unplaced)

    def add(self, params: Iterable[Tensor], sparse: Container[Tensor]) -> None:
        for p in params:
            if p not in self.index and graph.can_train(p):
                self.index[p] = len(self.params)
                self.params.append(p)
                if p in sparse:
                    self.loose.add(self.index[p])
        self._rebuild_tables()

    def claim(self, claims: Mapping[Tensor, Claim | None]) -> None:
        for p, claim in claims.items():
            self.claims.pop(p, None)
            if claim:
                self.claims[p] = claim
            if (bucket := self.bucket_of.get(self.index.get(p, -1))) is not None:
                self.members.pop(bucket, None)
                self.claim_of.pop(bucket, None)
        self.order = self.buckets
        self._rebuild_tables()

    def follow(self, stages: list[list[Tensor]]) -> None:
        """Lay buckets out as an earlier process did, whatever the next batch is. Sums then round as they did there."""
        if not self.members:
            self.stages = stages

    def together(self, waiting: list[Tensor]) -> list[tuple[Claim | None, list[Tensor]]]:
        """Of parameters that need buckets, those that may share one: they have one claim, and are of one stage."""
        known, wanted = {p for stage in self.stages for p in stage}, set(waiting)
        if new := [p for p in waiting if p not in known]:
            self.stages.append(new)
        groups: dict[tuple[int, Claim | None], list[Tensor]] = {}
        for number, stage in enumerate(self.stages):
            for p in filter(wanted.__contains__, stage):
                groups.setdefault((number, self.claims.get(p)), []).append(p)
        return [(claim, params) for (_, claim), params in groups.items()]

    def complete(self) -> None:
        """Give buckets to the trainable parameters that have none. If there are any, this waits for rank 0."""
        if not self.incomplete:
            return
        unseen = range(len(self.params) - 1, len(self.expected) - 1, -1)
        order = collectives.value_of(self.ranks, 0, [*unseen, *self.expected])
        time = {index: time for time, index in enumerate(order)}
        waiting = sorted((p for p in self._unplaced if p.requires_grad), key=lambda p: -time[self.index[p]])
        for claim, params in self.together(waiting):
            for bucket in _layout(claim)(self.ranks, params):
                self.members[bucket] = {self.index[p] for p in bucket.params}
                if claim:
                    self.claim_of[bucket] = claim
        self.members = dict(sorted(self.members.items(), key=lambda entry: max(time[i] for i in entry[1])))
        self.order = self.buckets
        self._rebuild_tables()

    def _rebuild_tables(self) -> None:
        self.bucket_of = {i: bucket for bucket, members in self.members.items() for i in members}
        self._unplaced = [p for p, i in self.index.items() if i not in self.bucket_of and i not in self.loose]
        self.updated_at_once = [p for p in self.params if p in self.claims and self.claims[p].at_once]


def _layout(claim: Claim | None) -> buckets.Layout:
    if claim is None:
        return buckets.averaged
    if not claim.sharded:
        return buckets.replicated
    return buckets.cut if claim.elementwise else buckets.owned

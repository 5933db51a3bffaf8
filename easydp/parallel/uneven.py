"""Lets ranks with fewer batches keep the others company."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch

from easydp.nested import to_device
from easydp.parallel import collectives
from easydp.parallel.ranks import Ranks
from easydp.parallel.reducer import alive

T = TypeVar("T")

_NONE: Any = object()


@contextmanager
def filler() -> Iterator[None]:
    """For every wrapped model: a batch that is not real must count for none of them."""
    with ExitStack() as unmute:
        for reducer in list(alive):
            if not reducer.muted:
                unmute.callback(reducer.mute())
        yield


def until_all_end(ranks: Ranks, batches: Iterable[T]) -> Iterator[T]:
    """`batches`, then its last again as a filler for as long as any rank has more.

    The loop so runs equally often everywhere, and optimizers, schedules and loss scales stay in step by themselves.
    """
    own, last, first_round = iter(batches), _NONE, True
    try:
        while True:
            batch = next(own, _NONE)
            source = collectives.first_rank(ranks, batch is not _NONE)
            if source is None:
                return
            if first_round and collectives.first_rank(ranks, batch is _NONE) is not None:  # it has none to repeat
                lent = to_device(batch, torch.device("cpu")) if ranks.rank == source else None
                last = to_device(collectives.value_of(ranks, source, lent), ranks.device)
            first_round = False
            _take_buffers_from(source)
            if batch is _NONE:
                with filler():
                    yield last
            else:
                yield (last := batch)
    finally:
        _take_buffers_from(0)


def _take_buffers_from(rank: int) -> None:
    for reducer in alive:
        reducer.buffer_source = rank

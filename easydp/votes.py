"""Makes one rank's wish to stop, save or read its metrics every rank's, at the same step."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch

from easydp.callbacks.base import Requests
from easydp.parallel import collectives
from easydp.parallel.ranks import Ranks

T = TypeVar("T")


class Votes:
    """They travel between the hosts while those do other work, and no device is read."""

    def __init__(self, ranks: Ranks, requests: Requests) -> None:
        self._ranks, self._requests = ranks, requests
        self.stop = self.save = self.fetch = False  # as all ranks have agreed
        self._ballot = bytearray(3)
        self._pending: collectives.Pending | None = None

    def cast(self, fetch: bool = False) -> None:
        self._ballot = bytearray([*self._requests.take(), fetch])
        self._pending = collectives.largest(self._ranks, torch.frombuffer(self._ballot, dtype=torch.uint8))

    def count(self) -> None:
        assert self._pending is not None
        self._pending.wait()
        stop, save, self.fetch = map(bool, self._ballot)
        self.stop, self.save = self.stop or stop, self.save or save

    def until_stopped(self, items: Iterable[T]) -> Iterator[T]:
        """Every rank must have equally many."""
        for item in items:
            self.cast()
            yield item
            self.count()
            if self.stop:
                return

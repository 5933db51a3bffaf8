"""This rank's micro-batches for each step, prepared ahead of it."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from easydp.config import Config
from easydp.data.batch import Batch, Dataset, Seeds
from easydp.data.keys import Use, derive
from easydp.data.order import Indices, Order, split_by_cost, split_by_count
from easydp.nested import map_tensors, to_device
from easydp.parallel.ranks import Ranks

_AHEAD = 2


@dataclass
class Work:
    """This rank's part of one batch. It may hold no micro-batch."""

    batches: list[Batch]
    seeds: list[int]  # for dropout, one per micro-batch
    counts: torch.Tensor  # labelled items, tokens and rows
    fillers: list[Batch] = field(default_factory=list)  # to run after `batches`, for no result
    rows: Indices = field(default_factory=lambda: np.empty(0, np.intp))  # of the whole batch, on all ranks


class Loader:
    """Every rank works out the same micro-batches from the seed, and collates only its own."""

    def __init__(self, rows: Dataset, collate: Callable[[list, Seeds], Batch], config: Config, ranks: Ranks) -> None:
        batch_size, micro_batch_size = config.train.batch_size, config.train.micro_batch_size
        assert batch_size and micro_batch_size, "the config has not been through settings.resolve"
        self.rows, self.collate, self.ranks = rows, collate, ranks
        self.order = Order(len(rows), batch_size, config.train.seed)
        self.micro_batches = math.ceil(batch_size / micro_batch_size)
        self._split = split_by_cost if config.fast.balance else split_by_count
        # Under full sharding each pass needs every rank's rows of the weights.
        self._equal_passes = config.parallel.shard == "full"

    def training(self, steps: range) -> Generator[Work]:
        def prepare(step: int) -> Work:
            return self._prepare(self.order.batch(step), (Use.TRAIN_ROW, step))

        return self._ahead(partial(prepare, step) for step in steps)

    def evaluation(self) -> Generator[Work]:
        """Each row once, on one rank, with the same randomness in every evaluation."""
        return self._ahead(partial(self._prepare, batch, (Use.EVAL_ROW, 0)) for batch in self.evaluation_batches())

    def evaluation_batches(self) -> list[Indices]:
        size = self.order.batch_size
        return np.split(np.arange(len(self.rows)), range(size, len(self.rows), size))

    def split(self, batch: Indices) -> list[Indices]:
        """The rows of each micro-batch."""
        return [batch[part] for part in self._split(self.rows.costs[batch], self.micro_batches)]

    def collated(self, indices: Indices, key: tuple[Use, int]) -> Batch:
        return self.collate([self.rows[index] for index in indices.tolist()], derive(self.order.seed, *key, indices))

    def _prepare(self, batch: Indices, key: tuple[Use, int]) -> Work:
        _, step = key
        parts = self.split(batch)
        own = np.arange(self.ranks.rank, len(parts), self.ranks.world_size)
        batches = [self.collated(parts[i], key) for i in own]
        counts = [
            sum(b.items for b in batches),
            sum(b.tokens for b in batches),
            sum(len(parts[i]) for i in own),
        ]
        work = Work(batches, derive(self.order.seed, Use.DROPOUT, step, own).tolist(), torch.tensor(counts), rows=batch)
        if self._equal_passes and len(own) * self.ranks.world_size < len(parts):
            work.fillers.append(batches[-1] if batches else self.collated(parts[-1], key))
        if self.ranks.device.type != "cuda":
            return work
        with torch.cuda.device(self.ranks.device):  # a new thread would otherwise open a context on card 0
            return map_tensors(torch.Tensor.pin_memory, work)

    def _ahead(self, jobs: Iterable[Callable[[], Work]]) -> Generator[Work]:
        with ThreadPoolExecutor(1, "easydp-data") as thread:
            queue: deque[Future[Work]] = deque()
            for job in jobs:
                queue.append(thread.submit(job))
                if len(queue) > _AHEAD:
                    yield to_device(queue.popleft().result(), self.ranks.device)
            while queue:
                yield to_device(queue.popleft().result(), self.ranks.device)

"""A user's own recipe for the launcher's tests: quick to import, and able to fail on demand."""

import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from easydp import Recipe
from easydp.data.batch import Batch, Seeds
from easydp.errors import UsageError


class Numbers:
    costs = np.ones(64)

    def __len__(self) -> int:
        return len(self.costs)

    def __getitem__(self, index: int) -> float:
        return index / len(self)


class Toy(Recipe):
    passes = 0

    def datasets(self) -> tuple[Numbers, None]:
        return Numbers(), None

    def model(self, device: torch.device) -> nn.Module:
        return nn.Linear(1, 1, device=device)

    def collate(self, rows: list, seeds: Seeds) -> Batch:
        return Batch(torch.tensor(rows)[:, None], items=len(rows), tokens=len(rows))

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        self.passes += 1
        time.sleep(0.01)
        if self.passes == 2 and self.config.recipe["fault"] == "refuse":
            raise UsageError("the toy was misused")
        return model(batch.inputs).float().square().sum()

    def export(self, model: nn.Module, folder: Path) -> None:
        folder.mkdir(exist_ok=True)

"""A recipe that learns, with dropout, and misbehaves as FAULTS says: "rank:place:fault ...". With a "!", only once."""

import ctypes
import multiprocessing
import os
import resource
import signal
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from easydp import Recipe
from easydp.data.batch import Batch, Seeds


class Points:
    costs = np.ones(20)

    def __len__(self) -> int:
        return len(self.costs)

    def __getitem__(self, index: int) -> list[float]:
        return [index / 10 - 1, index % 3 - 1.0]


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(2, 5), nn.Dropout(0.2), nn.Linear(5, 2)) for _ in "ab"))
        self.register_buffer("passes", torch.zeros((), dtype=torch.int64))  # the step, with one pass for each rank

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.blocks(x) - x.flip(1)).square().sum()


def hang() -> None:
    time.sleep(3600)


def hold_the_lock_in_c() -> None:
    mutex = ctypes.create_string_buffer(64)
    for _ in range(2):
        ctypes.PyDLL(None).pthread_mutex_lock(mutex)


def fail() -> None:
    try:
        int("x")
    except ValueError as error:
        raise KeyError("the recipe broke") from error


def start_workers() -> None:
    multiprocessing.get_context("fork").Process(target=hang, daemon=True).start()


def freeze() -> None:
    os.kill(os.getpid(), signal.SIGSTOP)


def crash() -> None:
    ctypes.string_at(0)


FAULTS = {
    "raise": fail,
    "hang": hang,
    "c": hold_the_lock_in_c,
    "freeze": freeze,
    "crash": crash,
    "workers": start_workers,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stop": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "exit": lambda: os._exit(0),
    "full": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300)),
}


def strike(place: str) -> None:
    for entry in os.environ.get("FAULTS", "").split():
        rank, where, fault = entry.rstrip("!").split(":")
        marker = Path(f"struck-{entry}")
        if (rank, where) == (os.environ.get("RANK"), place) and not (entry.endswith("!") and marker.exists()):
            marker.touch()
            FAULTS[fault]()


class Fragile(Recipe):
    def datasets(self) -> tuple[Points, Points]:
        for descriptor, name in ((1, "stdout"), (2, "stderr")):
            os.write(descriptor, f"{name} of rank {os.environ.get('RANK')}\n".encode())
        strike("start")
        return Points(), Points()

    def model(self, device: torch.device) -> nn.Module:
        return Net().to(device)

    def collate(self, rows: list, seeds: Seeds) -> Batch:
        strike("collate")
        return Batch(torch.tensor(rows), items=len(rows), tokens=len(rows))

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        if not model.training:
            strike(f"eval{int(model.passes)}")
            return model(batch.inputs)
        step = int(model.passes.add_(1))
        time.sleep(float(os.environ.get("PASS_SECONDS", "0.02")))
        strike(str(step))
        loss = model(batch.inputs)
        loss.register_hook(lambda _: strike(f"backward{step}"))
        return loss

    def export(self, model: nn.Module, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        save_file(dict(model.blocks.state_dict()), folder / "model.safetensors")

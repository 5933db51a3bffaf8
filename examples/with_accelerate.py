"""easydp prepares the model and the optimizer; Accelerate prepares the data loader and runs the trackers.

accelerate launch --multi_gpu --num_processes 2 examples/with_accelerate.py FOLDER
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import easydp

BATCH = 32


def make_task() -> tuple[nn.Module, TensorDataset]:
    torch.manual_seed(0)
    x = torch.randn(16 * BATCH, 8)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)), TensorDataset(x, x.sum(1, keepdim=True).sin())


def train(accelerator: Accelerator, model: easydp.EasyDataParallel, data: TensorDataset, folder: Path) -> None:
    optimizer = model.prepare_optimizer(torch.optim.AdamW(model.parameters(), lr=1e-2), clip_norm=1.0)
    loader = accelerator.prepare(DataLoader(data, batch_size=BATCH // accelerator.num_processes))
    accelerator.init_trackers("easydp-example", init_kwargs={"wandb": {"dir": str(folder)}})
    for step, (x, y) in enumerate(loader, start=1):
        loss = F.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        accelerator.log({"loss": accelerator.reduce(loss.detach(), "mean").item()}, step=step)
    weights = model.state_dict()  # on every rank
    if accelerator.is_main_process:
        torch.save(weights, folder / "weights.pt")
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the weights and the W&B run")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    net, data = make_task()
    # Without a GPU, Accelerate sees the other ranks only if it is told to use the CPU.
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), log_with="wandb")
    train(accelerator, easydp.EasyDataParallel(net, shard="optimizer"), data, folder)

"""Teaches a small network to tell three spiral arms apart. Name a file to save the weights in it."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import easydp

ROWS, BATCH, EPOCHS = 1536, 96, 12

torch.manual_seed(0)
labels, radius = torch.randint(3, (ROWS,)), 0.2 + 2 * torch.rand(ROWS)
angle = 2 * torch.pi * labels / 3 + 2 * radius + 0.2 * torch.randn(ROWS)
points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)

model = nn.Sequential(nn.Linear(2, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 3))
model = easydp.EasyDataParallel(model, shard="optimizer")
optimizer = model.prepare_optimizer(torch.optim.AdamW(model.parameters(), lr=1e-2), clip_norm=1.0)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * ROWS // BATCH)

for _ in range(EPOCHS):
    for rows in torch.randperm(ROWS).split(BATCH):
        rows = rows[model.ranks.rank :: model.ranks.world_size]
        logits = model(points[rows])
        F.cross_entropy(logits, labels[rows].to(logits.device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

with torch.no_grad():
    accuracy = (model(points).argmax(1).cpu() == labels).float().mean()
print(f"training accuracy {accuracy:.1%}")
weights = model.state_dict()
if len(sys.argv) > 1 and model.ranks.rank == 0:
    torch.save(weights, sys.argv[1])

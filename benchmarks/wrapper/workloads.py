"""The models that are trained, each with one seeded batch a rank.

Every step repeats that batch. The loss therefore falls quickly, and a contender that updates less than the
others ends with another loss, which fresh random labels would hide.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks.job import MASK_PROBABILITY

MODELS = ("bert-base", "resnet-50")
MANY_PARAMETERS = "many-parameters"
ROWS = 4  # a rank
TOKENS = 64  # a row
PIXELS = 224


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    blocks: list[nn.Module]  # FSDP2's units
    batch: dict[str, Tensor]

    def stepper(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[], Tensor]:
        """A function that trains `model`, which wraps this one's, for one step and returns the loss."""
        device = next(model.parameters()).device
        batch = {name: tensor.to(device) for name, tensor in self.batch.items()}

        def step() -> Tensor:
            loss = model(**batch)["loss"]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step


def build(name: str, rank: int = 0, rows: int = ROWS, *, tiny: bool = False, tied: bool = True) -> Workload:
    """The weights are the same on every rank, and the batch is the rank's own."""
    torch.manual_seed(0)
    data = torch.Generator().manual_seed(rank)
    if name == "bert-base":
        return _bert(rows, data, tiny, tied)
    return {"resnet-50": _resnet, MANY_PARAMETERS: _many_parameters}[name](rows, data, tiny)


def _bert(rows: int, data: torch.Generator, tiny: bool, tied: bool) -> Workload:
    from transformers import BertConfig, BertForMaskedLM  # takes seconds, and the last model does without

    small = {"vocab_size": 512, "hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2}
    model = BertForMaskedLM(BertConfig(tie_word_embeddings=tied, **(small if tiny else {})))
    head = model.cls.predictions
    head.decoder.bias = head.bias  # untying leaves two biases, of which one is never used
    ids = torch.randint(1, model.config.vocab_size, (rows, TOKENS), generator=data)
    masked = torch.rand(ids.shape, generator=data) < MASK_PROBABILITY
    batch = {"input_ids": ids.masked_fill(masked, 103), "labels": ids.masked_fill(~masked, -100)}
    return Workload(model, list(model.bert.encoder.layer), batch)


def _resnet(rows: int, data: torch.Generator, tiny: bool) -> Workload:
    from transformers import ResNetConfig, ResNetForImageClassification

    small = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 2]}
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000, **(small if tiny else {})))
    side = 32 if tiny else PIXELS
    batch = {
        "pixel_values": torch.randn(rows, 3, side, side, generator=data),
        "labels": torch.randint(1000, (rows,), generator=data),
    }
    return Workload(model, [block for stage in model.resnet.encoder.stages for block in stage.layers], batch)


class _Chain(nn.Module):
    """Linear layers with nothing between them: any other work would dilute the wrapper's share of a step."""

    def __init__(self, blocks: int, layers: int, width: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))) for _ in range(blocks)
        )
        for weight in (p for p in self.parameters() if p.dim() == 2):
            nn.init.orthogonal_(weight)  # else gradients would shrink to denormal numbers, which are slow

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        for block in self.blocks:
            x = block(x)
        return {"loss": x.square().mean()}


def _many_parameters(rows: int, data: torch.Generator, tiny: bool) -> Workload:
    model = _Chain(2, 5, 16) if tiny else _Chain(10, 50, 16)
    return Workload(model, list(model.blocks), {"x": torch.randn(rows, 16, generator=data)})

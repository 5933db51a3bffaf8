"""Muon for a model's hidden matrices, and AdamW for the rest."""

from torch import Tensor, nn, optim

from easydp.blocks import repeated_blocks
from easydp.errors import UsageError
from easydp.optim.combined import Combined


class MuonWithAdamW(Combined):
    """Muon's update is scaled to the size of AdamW's, so one `lr` serves both. Norms and biases get no decay."""

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        weight_decay: float = 0.01,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError("MuonWithAdamW takes the model, not its parameters: it has to see which are hidden.")
        hidden = dict.fromkeys(hidden_matrices(model))
        if not hidden:
            raise UsageError("The model has no hidden matrix for Muon to update: use AdamW.")
        parts: list[optim.Optimizer] = [
            optim.Muon(list(hidden), lr, weight_decay, momentum, adjust_lr_fn="match_rms_adamw")
        ]
        if groups := decay_groups([p for p in model.parameters() if p not in hidden]):
            parts.append(optim.AdamW(groups, lr, betas, eps, weight_decay))
        super().__init__(parts)


def decay_groups(params: list[nn.Parameter]) -> list[dict]:
    """Parameter groups with no weight decay on norms and biases (whatever is not a matrix)."""
    groups: list[dict] = [
        {"params": [p for p in params if p.dim() > 1]},
        {"params": [p for p in params if p.dim() <= 1], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def hidden_matrices(model: nn.Module) -> list[Tensor]:
    """The matrices of the repeated blocks, or without such blocks all but the first and the last. Never a table."""
    tables = {p for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) for p in m.parameters()}
    blocks = [block for block in repeated_blocks(model) if next(block.children(), None) is not None]
    inner = [p for block in blocks for p in block.parameters()] or [p for p in model.parameters() if p.dim() > 1][1:-1]
    return [p for p in inner if p.dim() == 2 and p not in tables]

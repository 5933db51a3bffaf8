"""Mixed precision. Weights and optimizer state stay in fp32."""

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(precision: str, device: torch.device) -> torch.autocast:
    if precision == "fp32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, DTYPES[precision])


def loss_scaler(precision: str, device: torch.device) -> torch.amp.GradScaler:
    """Only fp16's range needs one. Otherwise it passes everything through."""
    return torch.amp.GradScaler(device.type, enabled=precision == "fp16")

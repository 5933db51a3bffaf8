"""Mixed precision. Weights and optimizer state stay in fp32."""

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(precision: str, device: torch.device, keep_casts: bool = True) -> torch.autocast:
    """`keep_casts`: each weight's half-precision copy lasts until the context ends, which sharded weights must not."""
    if precision == "fp32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, DTYPES[precision], cache_enabled=keep_casts)


def loss_scaler(precision: str, device: torch.device) -> torch.amp.GradScaler:
    """Only fp16's range needs one. Otherwise it passes everything through."""
    return torch.amp.GradScaler(device.type, enabled=precision == "fp16")

_target_: torch.optim.SGD
lr: 1.0e-3
momentum: 0.9
weight_decay: 0.0

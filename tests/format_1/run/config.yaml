recipe:
  _target_: fragile.Fragile
  name: fragile
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.01
  weight_decay: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
model:
  name: fragile
  pretrained: true
data:
  train: /tmp/example/rows.txt
  eval: /tmp/example/rows.txt
  max_length: 128
  mask_probability: 0.15
train:
  steps: 24
  epochs: null
  seed: 0
  eval_every: 10
  batch_size: 8
  micro_batch_size: 4
  precision: fp32
  compile: false
  clip_norm: 1.0
  step_in_backward: true
  bad_steps_limit: null
  deterministic: false
schedule:
  name: linear
  warmup: 0.06
parallel:
  shard: optimizer
  shard_size: null
  reduce_dtype: fp32
fast:
  packed: true
  masked_head: true
  trim_last_layer: true
  balance: true
  cpu_tuning: true
launch:
  nproc: 2
  max_restarts: 3
run:
  dir: /tmp/example/run
  dry_run: false
  plan_for: null
  stall_timeout: 600.0
  slow_timeout: 3600.0
logger:
  name: none
  project: easydp
memory:
  recompute: none
  recompute_fraction: 1.0
  blocks: null
  offload: false
  budget: null
  plan: false
checkpoint:
  every: 4
  keep: 2
  best: eval/loss
  background: true
  resume: null
  allow_changes: []

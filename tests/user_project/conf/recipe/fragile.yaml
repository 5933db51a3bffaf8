# @package _global_
recipe:
  _target_: fragile.Fragile
  name: fragile

model:
  name: fragile

train:
  steps: 24
  precision: fp32
  batch_size: 8
  micro_batch_size: 4
  eval_every: 10

optimizer:
  lr: 0.01

memory:
  plan: false

defaults:
  - override /logger: none

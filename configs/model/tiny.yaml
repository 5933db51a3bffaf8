# @package _global_
# A small model with random weights, which needs no download.
model:
  name: tiny
  pretrained: false

# A fine-tuning rate would barely move random weights.
optimizer:
  lr: 1.0e-3

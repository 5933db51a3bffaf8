# @package _global_
recipe:
  _target_: toy.Toy
  name: toy
  demo_steps: 3
  fault: none  # what a rank does in its second pass: none or refuse

model:
  name: toy

defaults:
  - override /logger: none

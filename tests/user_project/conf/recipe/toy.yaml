# @package _global_
recipe:
  _target_: toy.Toy
  name: toy
  demo_steps: 3
  fault: none  # what the last rank does in its second pass: none, raise or refuse

model:
  name: toy

defaults:
  - override /logger: none

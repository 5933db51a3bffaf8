# @package _global_
recipe:
  _target_: easydp.recipes.bert.MaskedLanguageModel
  name: bert
  demo_steps: 30  # the length of a run on the built-in text

model:
  name: google-bert/bert-base-uncased

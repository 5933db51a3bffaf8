"""Hydra config groups, installed as `easydp.configs`."""

"""Optimizers driven by gradient hooks, parameter groups and schedules."""

"""Activation checkpointing, the memory plan and the budget."""

"""Readers, the order of rows, and micro-batches."""

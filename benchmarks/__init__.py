"""Benchmarks of easydp against its peers: `python -m benchmarks.mlm` and `python -m benchmarks.wrapper`."""

"""Benchmarks of easydp against its peers. `python -m benchmarks.mlm --help` is the way in."""

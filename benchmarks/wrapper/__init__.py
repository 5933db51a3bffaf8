"""EasyDataParallel against PyTorch's own wrappers. `python -m benchmarks.wrapper --help` is the way in."""

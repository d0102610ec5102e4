"""The GPU benchmark: one table that decides the defaults. Run it as `python -m benchmarks.gpu`."""

"""The programs behind the figures in docs/measurements.md. Run each from a clone, as `python -m benchmarks.NAME`."""

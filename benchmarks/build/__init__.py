"""The benchmark of building and pushing a matrix. `python -m benchmarks.build --help` says what it needs."""

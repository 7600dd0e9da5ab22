"""The clients for package indexes, the conda channel and container registries."""

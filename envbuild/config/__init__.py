"""Reads the user's files: matrix.toml, recipes and the dependency files that they name. `project` is the way in."""

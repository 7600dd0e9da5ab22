"""From locked files to an image in the engine: a base, shared package layers, and a Dockerfile on top."""

PREFIX = "/opt/env"
PYTHON = f"{PREFIX}/bin/python"
TOOLCHAIN = "/opt/cuda"  # gcc and nvcc, apart from Python so that every Python shares their layer
# No Python version in these paths, so that one layer serves every Python. A symlink leads here from the usual place,
# and at the same depth, which keeps the relative paths in RECORD right for `pip uninstall`.
SITE_PACKAGES = f"{PREFIX}/lib/python/site-packages"
INCLUDE = f"{PREFIX}/include/python"

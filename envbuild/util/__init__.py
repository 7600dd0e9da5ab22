"""Helpers that know nothing of cells, images or CUDA."""

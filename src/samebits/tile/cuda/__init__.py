"""Tile programs on NVIDIA GPUs."""

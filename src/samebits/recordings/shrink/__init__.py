"""Reduce a difference between two calls to a few terms or values."""

"""Experiments on rounding error."""

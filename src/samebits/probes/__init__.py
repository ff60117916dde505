"""Experiments that find out what a device computes."""

"""Inputs and outputs of device work: reading them, and shrinking them."""

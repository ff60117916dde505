"""Make a model's bits independent of its batch. docs/invariance.md is the guide."""

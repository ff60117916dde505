"""Black boxes that multiply matrices: GPUs, Python callables, and units posing as either."""

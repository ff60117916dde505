"""Matrices in the files that people keep them in. Nothing here unpickles."""

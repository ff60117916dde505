"""Timings that count only if the output is right."""

"""Compiling, caching and launching GPU code."""

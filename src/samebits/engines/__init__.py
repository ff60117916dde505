"""Engines compute a Product. They differ in speed alone: every one gives the same bits."""

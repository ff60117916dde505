"""Plans: how kernels string instructions together, and which one a library chooses."""

"""The tile programs of backward passes. None uses atomics, so each repeats, and a CPU predicts its bits."""

"""The arithmetic of every unit in exact integers: slow, readable, and independent of the engines."""

"""Starting a program on the arrays of each kind of GPU, and on a simulated one."""

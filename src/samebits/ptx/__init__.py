"""Run a kernel's PTX on a CPU, with the arithmetic of the GPU that it was compiled for."""

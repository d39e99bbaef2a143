"""The kernels as torch ops, with fake and autograd rules."""

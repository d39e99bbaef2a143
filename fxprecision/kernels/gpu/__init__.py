"""Generated Triton kernels. Triton is imported only when one is built."""

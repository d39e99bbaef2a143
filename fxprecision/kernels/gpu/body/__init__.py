"""The body's Triton kernels, their launches, and their check on first use."""

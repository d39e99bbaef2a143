"""The kernels that the ops of the body are lowered to: in C++, in Triton and in float64."""

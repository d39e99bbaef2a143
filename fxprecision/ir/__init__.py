"""What a site computes: dtypes, steps and specs. It imports neither torch.fx nor Triton."""

"""The behaviour of private torch APIs that we rely on, where a new release breaks first."""

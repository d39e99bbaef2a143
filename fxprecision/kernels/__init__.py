"""Kernels and their torch references. Nothing here knows of FX or of policies."""

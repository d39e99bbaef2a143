"""Measuring what precision does to a model: the work behind the command line."""

"""A transformers model that runs inside a serving engine, on that engine's batches and KV cache.

An engine's own model code rounds in other places than a trainer's, whatever kernels it is given. So
under a rule for the body, the engine runs the trainer's code, bound by `apply`.
"""

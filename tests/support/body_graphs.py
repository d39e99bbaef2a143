"""Judging a compiled body by its graph, since torch's kernels often give the same bits by luck."""

import contextlib

import torch

from fxprecision.body import torch_calls
from fxprecision.semantics import calls


@contextlib.contextmanager
def checked_backend(name):
    """Yield a backend like `name`, and then require that every call which rounds was ours."""
    ours, others = [], []

    def on_floats(node):
        values = (each.meta.get("example_value") for each in node.all_input_nodes)
        return any(torch.is_tensor(value) and value.is_floating_point() for value in values)

    def backend(module, inputs):
        for node in module.graph.nodes:
            if node.op.startswith("call") and node.target is not getattr and on_floats(node):
                if not torch_calls.moves(calls.name_of(node.target)):
                    (ours if node.target is torch_calls.call else others).append(node.target)
        return torch._dynamo.lookup_backend(name)(module, inputs)

    yield backend
    assert ours and others == []

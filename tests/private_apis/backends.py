"""Looking at the graphs that Dynamo hands to a backend."""

import torch


def seen_by_backend(look, function, *inputs, **options):
    seen = []
    torch.compile(function, backend=lambda m, _: seen.append(look(m.graph)) or m, **options)(
        *inputs
    )
    return seen


def len_of(graph):
    return len(graph.nodes)

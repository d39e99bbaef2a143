"""The Triton modules that a graph's sites would run, for its dump."""

from typing import Any

import torch

from fxprecision.kernels import dispatch
from fxprecision.kernels.gpu import hardware, source, tiles
from fxprecision.kernels.problem import Problem
from fxprecision.passes.context import Context, Found
from fxprecision.passes.graph import nodes
from fxprecision.passes.graph.nodes import tensor_of
from fxprecision.passes.lower import device_of, tail_of


def triton_sources(context: Context, found: Found) -> dict[str, str]:
    """Return the Triton module that a GPU runs for this site, at a few token counts."""
    spec, tail = nodes.spec_of(found.gemm), tail_of(found)
    op = found.gemm
    x_dtype, w_dtype = (tensor_of(node).dtype for node in op.args[:2])
    if dispatch.family(spec, torch.device("cuda"), x_dtype, w_dtype) != dispatch.TRITON:
        return {}
    fourth = {"route": "selection_bias", "stats": "labels"}.get(tail)
    given = {"bias": op.args[2], fourth: op.args[3]}
    given |= {"per_token": op.args[-2]} if tail == "stats" else {}
    named: Any = {name: tensor_of(node) for name, node in given.items() if name and node}
    gpu, (n, k) = hardware.gpu_of(device_of(context, found)), tensor_of(op.args[1]).shape
    gpu = hardware.GPUS["sm_90"] if gpu == hardware.INTERPRETER else gpu
    weight, texts = torch.empty((int(n), int(k)), dtype=w_dtype, device="meta"), {}
    for tokens in (1, 64, 4096):
        x = torch.empty((tokens, int(k)), dtype=x_dtype, device="meta")
        problem = Problem.of(tail, spec, x, weight, named)
        tile = next(tile for tile in tiles.candidates(problem, gpu) if tile != tiles.CUBLAS)
        texts[f"M{tokens}"] = source.generate(problem, tile, gpu)
    return texts

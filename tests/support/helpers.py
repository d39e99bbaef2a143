"""Small models and measures that the tests share."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxprecision._torch import compilation
from fxprecision.compiler import dynamo
from fxprecision.passes.graph import nodes

BOUND = 2e-6
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ROOT = Path(__file__).parents[2]


class OpCall(NamedTuple):
    tail: str
    spec: Any
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    result: Any


def error(got, want):
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    assert got.shape == want.shape
    return float((got - want).norm() / want.norm().clamp(min=1e-300))


def exact(x, weight, bias=None):
    return F.linear(x.double(), weight.double(), None if bias is None else bias.double())


def randn(*shape, dtype=BF16, scale=1.0, device="cpu"):
    return (torch.randn(shape) * scale).to(dtype).to(device)


def padded(rows, dtype=BF16, repeat=1):
    """Rows padded with zeros to K=128: Inductor computes very small GEMMs in fp32."""
    values = torch.tensor(rows, dtype=torch.float64)
    return F.pad(values, (0, 128 - values.shape[1])).to(dtype).repeat(repeat, 1)


def policy(role="router", **fields):
    return {"version": 1, "rules": [{"role": role, **fields}]}


def compiled(model, dynamic=None, fullgraph=False, **options):
    return torch.compile(
        model, backend="fxprecision", dynamic=dynamic, fullgraph=fullgraph, options=options or None
    )


def rewritten(model, *args, policy=None, dynamic=None):
    """Run the passes but not Inductor. Return the output, the calls left, and the report."""
    found = {}

    def passes_only(module, _):
        context = dynamo.context_for(nodes.graphs_in(module), policy)
        dynamo.run_passes(context)
        names = [nodes.call_of(n).name for graph in context.graphs for n in graph.nodes]
        found.update(calls=[n for n in names if n not in ("placeholder", "output", "getitem")])
        found.update(report=context.report())
        return module

    torch.compiler.reset()
    output = torch.compile(model, backend=passes_only, fullgraph=True, dynamic=dynamic)(*args)
    return output, found["calls"], found["report"]


def skip_inductor(monkeypatch):
    """Make the backend run AOTAutograd's graphs as they are. The list gains each of them."""
    from functorch.compile import aot_module_simplified, make_boxed_func

    graphs = []

    def keep(graph, _):
        graphs.append(graph.graph)
        return make_boxed_func(graph)

    monkeypatch.setattr(
        compilation, "compile_with_inductor", lambda m, i, _: aot_module_simplified(m, i, keep)
    )
    return graphs


def slow(*values):
    """A case that is left out by default."""
    return pytest.param(*values, marks=pytest.mark.slow)


def python(*arguments, env=None, check=True, cwd=ROOT):
    """Run a new interpreter, without Triton's interpreter."""
    variables = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | (env or {})
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=variables, cwd=cwd, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done


class Site(nn.Module):
    """One linear layer under `name`, and a function of this module and x as the forward."""

    def __init__(self, name, weight, forward, bias=None, **buffers):
        super().__init__()
        layer = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
        layer.weight = nn.Parameter(weight)
        layer.bias = None if bias is None else nn.Parameter(bias)
        self.add_module(name, layer)
        self.function = forward
        for key, value in buffers.items():
            self.register_buffer(key, value)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def _logits_and_best(module, x):
    logits = module.gate(x)
    return logits, logits.topk(1).indices


def router(weight, forward=_logits_and_best, **extra):
    return Site("gate", weight, forward, **extra)


def head(weight, forward=lambda module, x: module.lm_head(x), **extra):
    return Site("lm_head", weight, forward, **extra)


def mixed(module, weights, ids):
    """What the chosen experts give, where each is one row of `module.experts`."""
    return (module.experts[ids] * weights[..., None]).sum(-2)


class Block(nn.Module):
    """A sparse layer with a shared expert, whose experts are one matrix each."""

    def __init__(self, hidden, experts, split=False):
        super().__init__()
        self.gate = nn.Linear(hidden, experts, bias=False)
        self.experts = nn.Parameter(torch.randn(experts, hidden, hidden) / hidden**0.5)
        self.gate_proj = nn.Linear(hidden, hidden, bias=False)
        self.shared_expert_gate = nn.Linear(hidden, 1, bias=False)
        self.split = split

    def logits(self, x):
        return self.gate(x)

    def forward(self, x):
        logits = self.logits(x)
        if self.split:
            torch._dynamo.graph_break()
        weights, ids = logits.softmax(-1).topk(2)
        weights = (weights / weights.sum(-1, keepdim=True)).to(
            logits.dtype if self.split else x.dtype
        )
        outputs = torch.einsum("...i,eio->...eo", x, self.experts)
        chosen = outputs.gather(-2, ids[..., None].expand(*ids.shape, x.shape[-1]))
        shared = F.silu(self.gate_proj(x)) * self.shared_expert_gate(x).sigmoid()
        return x + (chosen * weights[..., None]).sum(-2) + shared


class TinyMoE(nn.Module):
    def __init__(
        self, layers=2, hidden=32, experts=8, vocabulary=96, tied=False, split=False, breaks=False
    ):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, hidden)
        self.layers = nn.ModuleList(Block(hidden, experts, split) for _ in range(layers))
        self.lm_head = nn.Linear(hidden, vocabulary, bias=False)
        if tied:
            self.lm_head.weight = self.embed.weight
        self.breaks = breaks
        self.to(BF16)

    def hidden(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            if self.breaks:  # in a loop, a break leaves each layer a frame of its own
                torch._dynamo.graph_break()
            x = layer(x)
        return x

    def forward(self, ids, labels=None):
        logits = self.lm_head(self.hidden(ids))
        if labels is None:
            return logits
        return F.cross_entropy(logits.float().view(-1, logits.shape[-1]), labels.view(-1))


def tokens(*shape):
    return torch.randint(96, shape or (2, 8))

"""Seeded router and head programs, written in every way that models write them.

A program is Python source that combines a form of the GEMM, steps, a selection, mixing and a
loss. The same source runs in float64 as its own reference, where `WIDE` is float64 too.
"""

import functools  # noqa: F401
import linecache
import math  # noqa: F401
import random
import sys
import types
from typing import NamedTuple

import torch
import torch.nn.functional as F  # noqa: F401
from torch import nn
from torch.utils.checkpoint import checkpoint  # noqa: F401

T, K, E, V = 12, 32, 8, 48

# `{m}` is the layer and `{w}` its weight. Each gives [T, N].
GEMMS = {
    "module": "{m}(x)",
    "linear": "F.linear(x, {w})",
    "upcast": "F.linear(x.to(WIDE), {w}.to(WIDE))",
    "late cast": "{m}(x).to(WIDE)",
    "operator": "x @ {w}.T",
    "upcast operator": "x.to(WIDE) @ {w}.to(WIDE).t()",
    "weight on the left": "({w} @ x.T).T",
    "mm": "torch.mm(x, {w}.transpose(0, 1))",
    "addmm": "torch.addmm(m.shift[: len({w})].to(x.dtype), x, {w}.t())",
    "bmm": "torch.bmm(x[None], {w}.T[None])[0]",
    "expanded bmm": "torch.bmm(x.view(2, -1, K), {w}.T.expand(2, -1, -1)).flatten(0, 1)",
    "tensordot": "torch.tensordot(x, {w}, dims=([1], [1]))",
    "inner": "torch.inner(x, {w})",
    "einsum": "torch.einsum('td,ed->te', x, {w})",
    "turned einsum": "torch.einsum('td,ed->et', x, {w}).t()",
    "weight-first einsum": "torch.einsum('ed,...d->...e', {w}, x)",
    "split einsum": "torch.einsum('thd,ehd->te', x.view(T, 2, -1), {w}.view(-1, 2, K // 2))",
    "batched": "{m}(x.view(2, -1, K)).view(T, -1)",
    "chunked weight": "torch.cat([F.linear(x, part) for part in {w}.chunk(2)], -1)",
    "joined weight": "F.linear(x, torch.cat([{w}, m.extra]))[:, :-2]",
    "narrowed weight": "F.linear(x, {w}.narrow(0, 0, len({w})))",
    "filled buffer": "{m}(filled(x))",
    "function": "Projection.apply(x, {w})",
}
ROUTER_GEMMS = {"two weights": "torch.cat([F.linear(x, {w}[2:]), F.linear(x, m.extra)], -1)"}
STEPS = {
    "scale": "z = z * 0.7",
    "scale in place": "z = z.clone(); z /= 1.5",
    "bias": "z = z + m.shift[: z.shape[-1]].to(z.dtype)",
    "softcap": "z = torch.tanh(z / 4) * 4",
    "widen": "z = z.to(WIDE)",
    "copy": "z = z.to(z.dtype, copy=True)",
    "temperature": "z = z / t[:, None].to(z.dtype)",
    "less the maximum": "z = z - z.max(-1, keepdim=True).values",
    "clamp": "z = z.clamp(-30, 30)",
    "mask": "z = z.masked_fill(torch.arange(z.shape[-1]) == 1, torch.finfo(z.dtype).min)",
    "view": "z = z.view(2, -1, z.shape[-1]).contiguous().flatten(0, 1)",
    "squeeze": "z = z[None].squeeze()",
}
ROUTER_STEPS = {
    "noise": "z = z + torch.randn_like(z) * 0",
    "normalise": "z = (z - z.mean(-1, keepdim=True)) / z.std(-1, keepdim=True)",
    "unit length": "z = F.normalize(z, dim=-1)",
    "split": "z = z.split([z.shape[-1] - 1, 1], -1)[0]",
}
SELECTIONS = {
    "softmax": "w, ids = z.softmax(-1).topk(2)",
    "wide softmax": "w, ids = F.softmax(z, dim=-1, dtype=WIDE).topk(2, dim=-1)",
    "after": "top, ids = z.topk(3); w = top.softmax(-1)",
    "top-1": "w, ids = z.softmax(-1).topk(1)",
    "max": "w, ids = z.softmax(-1).max(-1, keepdim=True)",
    "argmax": "p = z.softmax(-1); ids = p.argmax(-1, keepdim=True); w = p.gather(1, ids)",
    "sort": "w, ids = z.softmax(-1).sort(-1, descending=True); w, ids = w[:, :2], ids[:, :2]",
    "biased": "p = z.sigmoid(); ids = (p + m.lean[: p.shape[-1]]).topk(2)[1]; w = p.gather(1, ids)",
    "indexed": "p = z.softmax(-1); ids = p.topk(2).indices; w = p[torch.arange(T)[:, None], ids]",
    "given": "ids = given; w = z.gather(1, ids).softmax(-1)",
    "no grad": "p = z.softmax(-1)\nwith torch.no_grad(): ids = p.topk(2)[1]\nw = p.gather(1, ids)",
    "turned": "w, ids = z.t().softmax(0).topk(2, dim=0); w, ids = w.t(), ids.t()",
    "groups": (
        "p = z.sigmoid(); c = (p + m.lean).view(T, 4, -1); best = c.amax(-1).topk(2)[1]\n"
        "shut = c.new_ones(T, 4, dtype=torch.bool).scatter_(1, best, False)\n"
        "ids = c.masked_fill_(shut.unsqueeze(-1), -math.inf).flatten(1).topk(2)[1]\n"
        "w = p.gather(1, ids)"
    ),
}
WEIGHTINGS = {
    "as they are": "pass",
    "normalise": "w = w / (w.sum(-1, keepdim=True) + 0.25)",
    "scale": "w = w * 2.5",
    "logits' dtype": "w = w.to(z.dtype)",
    "input's dtype": "w = w.type_as(x)",
}
MIXINGS = {
    "sum": "out = (m.experts[ids] * w.to(x.dtype)[..., None]).sum(1)",
    "as they come": "out = x + (m.experts[ids] * w.unsqueeze(-1)).sum(-2)",
    "einsum": "out = torch.einsum('tk,tkd->td', w.to(x.dtype), m.experts[ids])",
    "dense": "out = x.new_zeros(T, E).scatter_(1, ids, w.to(x.dtype)) @ m.experts",
    "into the logits' dtype": (
        "out = torch.zeros(x.shape, dtype=z.dtype) + m.experts[ids[:, 0]] * w[:, :1]"
    ),
    "index_add": (
        "out = torch.zeros_like(x).index_add_(0, rows, (m.experts[ids[:, 0]] "
        "* w[:, :1]).to(x.dtype))"
    ),
}
AUXILIARIES = {
    "none": "aux = z.detach().new_zeros(())",
    "z-loss": "aux = z.logsumexp(-1).square().mean()",
    "balance": "aux = (z.softmax(-1).mean(0) * m.lean[: z.shape[-1]].to(z.dtype)).sum()",
    "bce": (
        "aux = F.binary_cross_entropy(z.sigmoid(), torch.full((T, "
        "z.shape[-1]), 0.25, dtype=z.dtype))"
    ),
}
LOSSES = {
    "logits": "out = z",
    "cross_entropy": "out = F.cross_entropy(z, y)",
    "wide sum": (
        "out = F.cross_entropy(z.to(WIDE), y.masked_fill(y % 3 == 0, -100), reduction='sum')"
    ),
    "each": "out = F.cross_entropy(z.view(-1, z.size(-1)), y, reduction='none')",
    "class weights": "out = F.cross_entropy(z, y, weight=m.shift.abs().to(z.dtype))",
    "gather": "out = z.log_softmax(-1).gather(-1, y[:, None])",
    "nll": "out = F.nll_loss(F.log_softmax(z[:, :-4], dim=-1), y)",
    "logsumexp": "out = z.gather(1, y[:, None])[:, 0] - z.logsumexp(-1)",
    "ratio": (
        "p = z.log_softmax(-1).gather(-1, y[:, None]); out = (p - p.detach()).exp() * t[:, None]"
    ),
}
WRAPPERS = {
    "plain": "return body(m, x, t, y, given)",
    "checkpoint": "return checkpoint(body, m, x, t, y, given, use_reentrant=False)",
    "reentrant": (
        "return checkpoint(functools.partial(body, m), x, t, y, given, use_reentrant=True)"
    ),
}


class Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return torch.mm(x, weight.t())

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return torch.mm(grad, weight), torch.mm(grad.t(), x)


def filled(x):
    out = torch.zeros_like(x)
    out[::2] += x[::2]
    out[1::2] = x[1::2]
    return out


class Program(NamedTuple):
    role: str
    parts: tuple[str, ...]
    source: str


def generate(seed):
    draw, parts = random.Random(seed), []

    def pick(table, weights=None):
        parts.append(draw.choices(list(table), weights)[0])
        return table[parts[-1]]

    role = draw.choice(["router", "router", "lm_head"])
    layer = "m.gate" if role == "router" else "m.lm_head"
    gemms = GEMMS | ROUTER_GEMMS if role == "router" else GEMMS
    lines = ["z = " + pick(gemms).format(m=layer, w=f"{layer}.weight")]
    # A masked logit is the dtype's lowest number, which no further step treats alike in two dtypes.
    steps = {k: v for k, v in STEPS.items() if k != "mask"} | (
        ROUTER_STEPS if role == "router" else {}
    )
    lines += [pick(steps) for _ in range(draw.randint(0, 2))]
    if role == "router":
        whole = {k: v for k, v in SELECTIONS.items() if k != "groups" or "split" not in parts}
        lines += [pick(whole), pick(WEIGHTINGS), pick(MIXINGS), pick(AUXILIARIES)]
        lines.append("return out, aux, w, ids")
    else:
        loss = pick(LOSSES)
        lines += (
            [pick({"mask": STEPS["mask"]})] if parts[-1] != "logits" and draw.random() < 0.2 else []
        )
        lines += [loss, "return (out,)"]
    body = "\n".join(lines).replace("\n", "\n    ")
    wrapper = pick(WRAPPERS, [6, 1, 1])
    signature = "(m, x, t, y, given):\n    "
    return Program(
        role, tuple(parts), f"def body{signature}{body}\n\ndef forward{signature}{wrapper}\n"
    )


def build(program, seed, dtype):
    """Return the model and its inputs. Their values are bf16's in either dtype."""
    torch.manual_seed(seed)
    name = f"program_{seed}.py"
    linecache.cache[name] = (len(program.source), None, program.source.splitlines(True), name)
    wide = torch.promote_types(dtype, torch.float32)
    module = sys.modules[f"program_{seed}"] = types.ModuleType(f"program_{seed}")
    names = vars(module)  # Dynamo's guards look a function's globals up by its module's name
    names |= globals() | names | {"WIDE": wide, "rows": torch.arange(T)}
    exec(compile(program.source, name, "exec"), names)
    model = type("Model", (nn.Module,), {"forward": names["forward"]})()

    def values(*shape, scale=1.0):
        return (torch.randn(shape) * scale).bfloat16().to(dtype)

    layer = nn.Linear(K, E if program.role == "router" else V, bias=False)
    layer.weight = nn.Parameter(values(*layer.weight.shape, scale=0.2))
    model.add_module("gate" if program.role == "router" else "lm_head", layer)
    model.experts, model.extra = nn.Parameter(values(E, K)), nn.Parameter(values(2, K))
    model.register_buffer("shift", values(V, scale=0.5))
    model.register_buffer("lean", (torch.randn(E) * 0.05).to(wide))
    t, labels = (values(T).abs() + 0.5).bfloat16().to(dtype), torch.randint(2, V - 4, (T,))
    return model, (values(T, K).requires_grad_(), t, labels, torch.rand(T, E - 1).topk(2).indices)

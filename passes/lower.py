"""Fix which kernel family serves each op, and describe it for the report.

Before:                                  After:
    fxprecision.linear(x, w, None, spec)     fxprecision.linear.inference(x, w, None, spec')

The tile for a token count is chosen inside the op, so a new count needs no new graph.
"""

from typing import Any

import torch

from fxprecision.ir import dtypes
from fxprecision.ir.spec import Spec
from fxprecision.kernels import dispatch
from fxprecision.kernels.gpu import cards, source, tiles
from fxprecision.kernels.problem import Problem
from fxprecision.ops import label_ops
from fxprecision.passes.context import Context, Found
from fxprecision.passes.graph import nodes
from fxprecision.passes.graph.nodes import call_of, tensor_of
from fxprecision.report.sites import TOKENS


def lower(context: Context) -> None:
    for found in context.lowered():
        op = found.gemm
        spec = nodes.spec_of(op).replace(kernel=context.kernel, autotune=context.autotune)
        nodes.set_spec(op, spec)
        if call_of(op).name.startswith("fxprecision::") and not _needs_grad(op):
            op.target = op.target.overloadpacket.inference  # type: ignore[union-attr]
        _describe(found, spec, _device(context, found))


def _needs_grad(op: torch.fx.Node) -> bool:
    value = nodes.value_of(op)
    results = value if isinstance(value, tuple) else (value,)
    if not torch.is_grad_enabled():
        return any(result.requires_grad for result in results)
    return any(tensor_of(node).requires_grad for node in op.all_input_nodes)


def _device(context: Context, found: Found) -> torch.device:
    stored = context.stored(found.leaf)
    return (tensor_of(found.gemm.args[0]) if stored is None else stored).device


def _tail(found: Found) -> str:
    if found.gemm.target in (label_ops.label_loss, label_ops.gathered_log_probs):
        return "stats"
    return "route" if nodes.spec_of(found.gemm).routing else "store"


def _describe(found: Found, spec: Spec, device: torch.device) -> None:
    site, tail = found.site, _tail(found)
    x, weight = (tensor_of(node).dtype for node in found.gemm.args[:2])
    site.op = {"store": "linear", "route": "route", "stats": "log_probs"}[tail]
    site.after.setdefault("logits", spec.out_dtype)
    if device.type == "meta":
        site.kernel = "Triton on CUDA, C++ on CPU"
    else:
        site.kernel = dispatch.family(spec, device, x, weight)
        if site.kernel == dispatch.TRITON and (reason := cards.card_of(device).objection()):
            site.kernel = dispatch.TorchKernel(tail, spec, reason).name
    if (
        device.type in ("cuda", "meta")
        and tail == "store"
        and tiles.vendor_allowed(spec, x, weight)
    ):
        if spec.autotune or (not spec.steps and spec.out_dtype == "float32"):
            when = (
                "where it is faster" if spec.autotune else f"above {tiles.VENDOR_FROM // 2} tokens"
            )
            site.notes.append(f"on CUDA the vendor GEMM runs {when}; its error may reach 2e-5")
    if spec.batch_invariant and site.role == "router" and not spec.routing:
        site.notes.append("batch invariance covers its logits, but not the routing after them")
    n, k = site.shape
    written = 16 if tail == "stats" else n * dtypes.BY_NAME[spec.out_dtype].itemsize
    if spec.routing:
        each = 8 + dtypes.BY_NAME[spec.routing.out_dtype].itemsize
        written = written * spec.routing.keep_logits + spec.routing.top_k * each
    site.flops = 2 * n * k * TOKENS
    site.bytes = n * k * weight.itemsize + (k * x.itemsize + written) * TOKENS


def triton_sources(context: Context, found: Found) -> dict[str, str]:
    """Return the Triton module that a GPU runs for this site, at a few token counts."""
    spec, tail = nodes.spec_of(found.gemm), _tail(found)
    op = found.gemm
    x_dtype, w_dtype = (tensor_of(node).dtype for node in op.args[:2])
    if dispatch.family(spec, torch.device("cuda"), x_dtype, w_dtype) != dispatch.TRITON:
        return {}
    fourth = {"route": "selection_bias", "stats": "labels"}.get(tail)
    given = {"bias": op.args[2], fourth: op.args[3]}
    given |= {"per_token": op.args[-2]} if tail == "stats" else {}
    named: Any = {name: tensor_of(node) for name, node in given.items() if name and node}
    card, (n, k) = cards.card_of(_device(context, found)), found.site.shape
    card = cards.CARDS["sm_90"] if card == cards.INTERPRETER else card
    weight, texts = torch.empty((n, k), dtype=w_dtype, device="meta"), {}
    for tokens in (1, 64, 4096):
        x = torch.empty((tokens, k), dtype=x_dtype, device="meta")
        problem = Problem.of(tail, spec, x, weight, named)
        tile = next(tile for tile in tiles.candidates(problem, card) if tile != tiles.VENDOR)
        texts[f"M{tokens}"] = source.generate(problem, tile, card)
    return texts

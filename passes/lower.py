"""Fix which kernel family serves each op, and describe it for the report.

Before:                                  After:
    fxprecision.linear(x, w, None, spec)     fxprecision.linear.inference(x, w, None, spec')

The tile for a token count is chosen inside the op, so a new count needs no new graph.
"""

import torch

from fxprecision.ir import dtypes
from fxprecision.ir.spec import Spec
from fxprecision.kernels import dispatch
from fxprecision.kernels.gpu import hardware, tiles
from fxprecision.ops import label_ops
from fxprecision.passes.context import Context, Found
from fxprecision.passes.graph import nodes
from fxprecision.passes.graph.nodes import call_of, tensor_of
from fxprecision.report.sites import TOKENS, Site


def lower(context: Context) -> None:
    for found in context.lowered():
        op = found.gemm
        spec = nodes.spec_of(op).replace(kernel=context.kernel, autotune=context.autotune)
        nodes.set_spec(op, spec)
        if call_of(op).name.startswith("fxprecision::") and not _needs_grad(op):
            op.target = op.target.overloadpacket.inference  # type: ignore[union-attr]
        _describe(found, spec, device_of(context, found))


def _needs_grad(op: torch.fx.Node) -> bool:
    value = nodes.value_of(op)
    results = value if isinstance(value, tuple) else (value,)
    if not torch.is_grad_enabled():
        return any(result.requires_grad for result in results)
    return any(tensor_of(node).requires_grad for node in op.all_input_nodes)


def device_of(context: Context, found: Found) -> torch.device:
    stored = context.stored(found.leaf)
    return (tensor_of(found.gemm.args[0]) if stored is None else stored).device


def tail_of(found: Found) -> str:
    if found.gemm.target in (label_ops.label_loss, label_ops.gathered_log_probs):
        return "stats"
    return "route" if nodes.spec_of(found.gemm).routing else "store"


def _describe(found: Found, spec: Spec, device: torch.device) -> None:
    site, tail = found.site, tail_of(found)
    x, weight = (tensor_of(node).dtype for node in found.gemm.args[:2])
    site.op = {"store": "linear", "route": "route", "stats": "log_probs"}[tail]
    site.after.setdefault("logits", spec.out_dtype)
    if device.type == "meta":
        site.kernel = "Triton on CUDA, C++ on CPU"
    else:
        site.kernel = dispatch.family(spec, device, x, weight)
        on_triton = site.kernel == dispatch.TRITON
        if on_triton and (reason := hardware.gpu_of(device).unsupported_reason()):
            site.kernel = dispatch.TorchKernel(tail, spec, reason).name
    if device.type in ("cuda", "meta") and site.role == "lm_head":
        _note_cublas(site, spec, tail, tiles.cublas_allowed(spec, x, weight))
    if spec.batch_invariant and site.role == "router" and not (spec.routing or spec.whole_rows):
        site.notes.append("batch invariance covers its logits, but not the routing after them")
    n, k = site.shape
    written = 16 if tail == "stats" else n * dtypes.BY_NAME[spec.out_dtype].itemsize
    if spec.routing:
        each = 8 + dtypes.BY_NAME[spec.routing.out_dtype].itemsize
        written = written * spec.routing.keep_logits + spec.routing.top_k * each
    site.flops = 2 * n * k * TOKENS
    site.bytes = n * k * weight.itemsize + (k * x.itemsize + written) * TOKENS


def _note_cublas(site: Site, spec: Spec, tail: str, allowed: bool) -> None:
    """Note in a head's report when cuBLAS runs it, since its error bound is wider there."""
    bare = tail == "store" and not spec.steps and spec.out_dtype == "float32"
    if allowed and (spec.autotune or bare):
        when = "where it is faster" if spec.autotune else f"above {tiles.CUBLAS_FROM // 2} tokens"
        site.notes.append(f"on CUDA cuBLAS runs {when}; its error may reach 2e-5")

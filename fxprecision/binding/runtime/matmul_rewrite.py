"""Putting our GEMM in the place of any matmul of a site's weight."""

import traceback

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxprecision._torch import autograd, dynamo_hints
from fxprecision.binding.runtime import operands, topk_replay
from fxprecision.binding.runtime.operands import Origin
from fxprecision.binding.runtime.scope import Scope
from fxprecision.binding.runtime.sites import BoundSite, recipe_key
from fxprecision.ir import dtypes
from fxprecision.ir.spec import Spec
from fxprecision.ops import label_ops, sharded
from fxprecision.semantics import calls, matmuls, region
from fxprecision.semantics.calls import Call, autocast_dtype, tensor_of
from fxprecision.semantics.region import Tag


def _weight(scope: Scope, value: object) -> Origin | None:
    origin = scope.operands.origin(value)
    return origin if origin is not None and origin.kind == "weight" else None


def rewrite_matmul(scope: Scope, call: Call, run: operands.Run) -> Tensor | None:
    """Return the result under the policy, or None if this is no forward matmul of a site's."""
    origins = [_weight(scope, value) for value in calls.operands(call)]
    weights = [origin for origin in origins if origin is not None]
    if len(weights) != 1 or weights[0].site is None:
        return None
    site, source = weights[0].site, weights[0].source
    if not site.recipes:
        return None if scope.in_backward else _as_written(scope, site, run(call))
    if call.name == "linear_cross_entropy":
        return _loss(scope, call, site, source)
    out = call.kwargs.get("out")
    if isinstance(out, Tensor) and out.dtype == torch.float32 and not torch.is_grad_enabled():
        rest = {name: value for name, value in call.kwargs.items() if name != "out"}
        logits = rewrite_matmul(scope, call._replace(kwargs=rest), run)
        if logits is not None and logits.shape == out.shape:  # that holds any rule's logits
            return out.copy_(scope.finished(logits))
    found = matmuls.matmul(call, tensor_of)
    if found is None:
        if out is not None and not scope.in_backward:
            site.warn(f"a {call.name} with out= multiplies it; {_remedy_for_out()}")
        return None
    side = 1 if _weight(scope, found.operands[1]) is not None else 0
    x, parts = found.operands[1 - side], matmuls.gemm(call, tensor_of) if side else None
    if _weight(scope, found.operands[side]) is None or (not side and isinstance(x, nn.Parameter)):
        return None
    given = [v for v in calls.operands(call) if isinstance(v, torch.dtype)]
    tag = scope.tag(x)
    narrow = scope.operands.origin(x)
    # Where the model upcasts its input, it wants fp32 results, and autocast is only in the way.
    cast = autocast_dtype(x) if narrow is None or narrow.source.dtype == x.dtype else None
    original = given[0] if given else cast or (x.dtype if tag is None else tag.original)
    if original == torch.float64 and source.dtype != torch.float64 and not site.facts.in_float64:
        return None  # a reader's own
    x = scope.restored(x) if narrow is None else narrow.source
    if parts is not None:
        weight = source.t() if parts.transposed else source
        gemm = matmuls.Gemm(x, weight, parts.bias, False)
        return _logits(scope, site, original, gemm) if _fits(site, *gemm[:3]) else None
    plan = matmuls.canonical_form(found, side, x, found.operands[side])
    if plan is None:
        site.warn(f"this {call.name} is no plain matmul; write it as F.linear")
        return None
    x, weight = matmuls.viewed(x, plan.x), matmuls.viewed(source, plan.weight)
    if not _fits(site, x, weight, found.bias):
        return None
    logits = _logits(scope, site, original, matmuls.Gemm(x, weight, found.bias, False))
    tag, result = scope.tag(logits), matmuls.viewed(logits, plan.result)
    result = result if found.addend is None else (result + found.addend).to(result.dtype)
    scope.mark(result, tag)
    return result


@dynamo_hints.constant
def _remedy_for_out() -> str:
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    if any(name.startswith("trl.") for name in callers):
        return "that is TRL's fused head, so pass the trainer to fxprecision.apply"
    return "write that as F.linear"


def _fits(site: BoundSite, x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether our GEMM can take these operands as the site's, with a warning if it should.

    A matmul along the weight's other axis, as in a backward pass, is not the site's.
    """
    if site.facts.hidden is not None and weight.shape[1] != site.facts.hidden:
        return False
    reason = operands.unsupported_reason(x, weight, bias)
    if reason is not None:
        site.warn(reason)
    return reason is None


def _logits(scope: Scope, site: BoundSite, original: torch.dtype, gemm: matmuls.Gemm) -> Tensor:
    """Run a site's GEMM, and begin its region. `original` is the dtype that the model gave it."""
    x, weight, bias, _ = gemm
    memory, recipe = scope.memory, site.recipes[recipe_key(weight.dtype, original)]
    memory.site, memory.original, memory.counted = site, original, []
    topk_replay.begin(memory, site, x)
    memory.in_function = scope.trains and autograd.in_function_forward()
    logits = sharded.linear(x, weight, bias, recipe.spec)
    memory.mark(logits, Tag(recipe, region.LOGITS, original))
    return logits


def _as_written(scope: Scope, site: BoundSite, logits: Tensor) -> Tensor:
    """Tag the logits of a router that has no rule, so that its choice can be recorded."""
    memory, recipe = scope.memory, region.Recipe("router", "", (logits.dtype,), False, None)
    memory.site, memory.original, memory.counted = site, logits.dtype, []
    topk_replay.begin(memory, site, logits)
    memory.mark(logits, Tag(recipe, region.LOGITS, logits.dtype))
    return logits


def _loss(scope: Scope, call: Call, site: BoundSite, weight: Tensor) -> Tensor | None:
    """Run `F.linear_cross_entropy` under the policy, without the logits where its options allow."""
    (x, _, bias, _), labels, options = matmuls.cross_entropy_parts(call)
    if weight.dim() != 2 or not _fits(site, x, weight, bias):
        return None
    original = autocast_dtype(x) or x.dtype
    recipe = site.recipes[recipe_key(weight.dtype, original)]
    soft = labels.is_floating_point() or bool(options.get("label_smoothing"))
    fuses = label_ops.unsupported_reason(recipe.chain, "weight" in options, soft) is None
    if fuses and not sharded.is_sharded(weight):
        rest = (options.get("ignore_index", -100), options.get("reduction", "mean"), False, None)
        loss = label_ops.label_loss(x, weight, bias, labels, *rest, recipe.spec)
    else:
        gemm = matmuls.Gemm(x, weight, bias, False)
        logits = scope.finished(_logits(scope, site, original, gemm))
        if "weight" in options:
            options["weight"] = options["weight"].to(logits.dtype)
        loss = F.cross_entropy(logits, labels, **options)
    scope.mark(loss, Tag(recipe, region.DERIVED, original))
    return loss


def with_one_dtype(call: Call) -> Call:
    """Cast the operands of a matmul or scatter to one dtype.

    This is for the backward pass of a user's `autograd.Function`, which gets an fp32 gradient from
    the site where it expects the model's dtype.
    """
    tensors = [value for value in calls.operands(call) if isinstance(value, Tensor)]
    floats = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    if len(set(floats)) < 2 or not (call.name in calls.GEMMS or call.name in calls.SCATTERS):
        return call
    dtype = floats[0]
    if call.name in calls.GEMMS and not call.in_place:
        out = call.kwargs.get("out")
        dtype = min(floats, key=lambda each: each.itemsize) if out is None else out.dtype
    return calls.with_operands(
        call, lambda v: v.to(dtype) if isinstance(v, Tensor) and v.is_floating_point() else v
    )


def mixed_matmul(call: Call) -> Tensor | None:
    """Run such a backward pass's plain matmul on our GEMM, which needs no cast of the gradient."""
    parts = matmuls.gemm(call, tensor_of)
    if parts is None or parts.x.dtype == parts.weight.dtype or autocast_dtype(parts.x):
        return None
    dtype = min(parts.x.dtype, parts.weight.dtype, key=lambda each: each.itemsize)
    spec = Spec(fp32_terms=2, out_dtype=dtypes.name(dtype), role="grad").encode()
    weight = parts.weight.t() if parts.transposed else parts.weight
    return sharded.linear(parts.x, weight, parts.bias, spec)

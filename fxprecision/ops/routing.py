"""`fxprecision::route`: a whole router, from hidden states to mixing weights and expert ids."""

from typing import Any

import torch
from torch import Tensor

from fxprecision.ir import dtypes, steps
from fxprecision.ir.spec import Routing, Spec, decode
from fxprecision.kernels import dispatch, reference, softmax_stats
from fxprecision.ops import gemm, witness
from fxprecision.ops.library import define

MAX_EXPERTS = 4096  # one program holds a token's every score


def objection(routing: Routing, experts: int) -> str | None:
    """Return why the kernels cannot route among `experts` in this way, if they cannot."""
    if experts > MAX_EXPERTS:
        return f"{experts} experts are more than the limit of {MAX_EXPERTS}"
    if not 1 <= routing.top_k <= experts:
        return f"top_k must be from 1 to the {experts} experts, got {routing.top_k}"
    if routing.groups < 1 or experts % routing.groups or routing.groups > 64:
        return f"groups must divide the {experts} experts and be at most 64, got {routing.groups}"
    if not 1 <= routing.top_groups <= routing.groups:
        return f"top_groups must be from 1 to {routing.groups}, got {routing.top_groups}"
    if not 1 <= routing.group_top <= experts // routing.groups:
        return f"a group of {experts // routing.groups} has no best {routing.group_top}"
    return None


def _compute(
    x: Tensor, weight: Tensor, bias: Tensor | None, selection_bias: Tensor | None, spec: str
) -> tuple[Tensor, ...]:
    gemm.check_operands(x, weight, bias, selection_bias)
    if witness.watchers:
        witness.note(weight, spec)
    results = dispatch.run("route", spec, gemm.as_rows(x), weight, bias, selection_bias)
    return results if x.dim() == 2 else tuple(gemm.with_rows_of(x, r) for r in results)


def _fake(
    x: Tensor, weight: Tensor, bias: Tensor | None, selection_bias: Tensor | None, spec: str
) -> tuple[Tensor, ...]:
    gemm.check_operands(x, weight, bias, selection_bias)
    decoded, lead = decode(spec), x.shape[:-1]
    routing = decoded.routing
    assert routing is not None
    width = weight.shape[0] if routing.keep_logits else 0
    return (
        x.new_empty((*lead, routing.top_k), dtype=dtypes.BY_NAME[routing.out_dtype]),
        x.new_empty((*lead, routing.top_k), dtype=torch.int64),
        x.new_empty((*lead, width), dtype=dtypes.BY_NAME[decoded.out_dtype]),
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    # The caller may change its logits or ids in place, as it may those of the ops replaced.
    ctx.save_for_backward(*inputs[:4], output[1].clone())
    ctx.spec = decode(inputs[4])


def _backward(ctx: Any, g_weights: Tensor, _: Tensor, g_logits: Tensor) -> tuple[Any, ...]:
    """The ids are those of the forward pass; only the logits are computed again."""
    x, weight, bias, selection_bias, ids = ctx.saved_tensors
    spec: Spec = ctx.spec
    routing = spec.routing
    assert routing is not None
    raw = gemm.linear(x, weight, None, softmax_stats.raw_spec(spec).encode())
    logits = steps.run(spec.steps, raw, bias)
    chosen = reference.chosen_values(routing, logits, selection_bias, ids)
    g_chosen, _none = steps.pull_back(routing.final, g_weights.to(chosen.dtype), chosen)
    scoring = routing.choice if routing.values is None else routing.values
    if routing.values is None and routing.groups > 1:  # a chosen `fill` is a constant
        g_chosen = g_chosen.where(chosen != routing.fill, 0.0)
    g_scores = torch.zeros_like(logits, dtype=g_chosen.dtype).scatter(-1, ids, g_chosen)
    grad, at_bias = steps.pull_back(scoring, g_scores, logits, selection_bias)
    if routing.keep_logits:
        grad = grad + g_logits
    g_selection = None
    if selection_bias is not None and at_bias is not None and ctx.needs_input_grad[3]:
        g_selection = gemm.as_rows(at_bias).sum(0).to(selection_bias.dtype)
    return *gemm.gradients(spec, grad, x, weight, bias, ctx.needs_input_grad), g_selection, None


route = define(
    "route(Tensor x, Tensor weight, Tensor? bias, Tensor? selection_bias, str spec)"
    " -> (Tensor, Tensor, Tensor)",
    _compute,
    _fake,
    _save,
    _backward,
)

"""`fxprecision::route`: a whole router, from hidden states to top-k weights and expert ids."""

from typing import Any

import torch
from torch import Tensor

from fxprecision import events
from fxprecision._torch import dispatcher, patches
from fxprecision.aliases import Args
from fxprecision.ir import dtypes, steps
from fxprecision.ir.spec import Spec, decode
from fxprecision.kernels import dispatch, reference
from fxprecision.kernels.tails.route import routing_of
from fxprecision.ops import gemm
from fxprecision.ops.rules import define

Operand = Tensor | None


def faults_in(ids: Tensor, experts: int) -> dict[str, Tensor]:
    """Return each way in which given ids can be wrong, with the tokens that it is true of."""
    ordered = ids.sort(-1).values
    return {
        f"an id outside the {experts} experts": ((ids < -1) | (ids >= experts)).any(-1),
        "-1 in only some of its slots": (ids < 0).any(-1) & (ids >= 0).any(-1),
        "a repeated id": ((ordered.diff() == 0) & (ordered[..., 1:] >= 0)).any(-1),
    }


def _check_ids(ids: Tensor, experts: int) -> None:
    for fault, tokens in faults_in(ids, experts).items():
        if not ids.is_cpu:
            dispatcher.assert_on_device(~tokens.any(), f"a token has {fault}")
        elif tokens.any():
            token = int(tokens.nonzero()[0])
            raise ValueError(f"token {token} has {fault}: {ids[token].tolist()}")


def _compute(
    x: Tensor,
    weight: Tensor,
    bias: Operand,
    selection_bias: Operand,
    spec: str,
    given: Operand = None,
) -> tuple[Tensor, ...]:
    events.note_op(weight, spec)
    if x.dim() == 2 and given is None:
        return dispatch.run("route", spec, x, weight, bias=bias, selection_bias=selection_bias)
    dispatch.check_storage(x, given)
    if given is not None:
        given = gemm.as_rows(given)
        # A replay has checked its ids, and only the CPU kernel uses one as an address.
        if given.is_cpu or not decode(spec).policy:
            _check_ids(given, len(weight))
    operands = {"bias": bias, "selection_bias": selection_bias, "given": given}
    results = dispatch.run("route", spec, gemm.as_rows(x), weight, **operands)
    return results if x.dim() == 2 else tuple(gemm.with_rows_of(x, r) for r in results)


def _fake(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    bias, selection_bias, spec, *_ = rest
    decoded = gemm.check("route", spec, x, weight, bias=bias, selection_bias=selection_bias)
    lead = x.shape[:-1]
    routing = routing_of(decoded)
    width = weight.shape[0] if routing.keep_logits else 0
    return (
        x.new_empty((*lead, routing.top_k), dtype=dtypes.BY_NAME[routing.out_dtype]),
        x.new_empty((*lead, routing.top_k), dtype=torch.int64),
        x.new_empty((*lead, width), dtype=dtypes.BY_NAME[decoded.out_dtype]),
    )


def _save(ctx: Any, inputs: Args, output: tuple[Tensor, ...]) -> None:
    # The caller may change its logits or ids in place, as it may those of the ops replaced.
    ctx.save_for_backward(*inputs[:4], output[1].clone())
    ctx.spec = decode(inputs[4])


def _backward(
    ctx: Any, g_weights: Tensor, _: Tensor, g_logits: Tensor
) -> tuple[Tensor | None, ...]:
    """Return the gradients. The logits are computed again, but the ids are the forward pass's."""
    x, weight, bias, selection_bias, ids = ctx.saved_tensors
    spec: Spec = ctx.spec
    routing = routing_of(spec)
    raw = gemm.matmul(spec.raw(), x, weight)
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
    return *gemm.gradients(spec, grad, x, weight, bias, ctx.needs_input_grad), g_selection


route = define("route", _compute, _fake, _save, _backward)


def _directly(
    x: Tensor,
    weight: Tensor,
    bias: Operand,
    selection_bias: Operand,
    spec: str,
    given: Operand = None,
) -> tuple[Tensor, ...]:
    """Skip the dispatcher, which at a few tokens costs a quarter of the whole router."""
    if given is not None or events.op_calls or x.dim() != 2 or dispatcher.is_intercepted():
        return torch.ops.fxprecision.route.inference(x, weight, bias, selection_bias, spec, given)
    if bias is None and selection_bias is None:
        return dispatch.run("route", spec, x, weight)
    return dispatch.run("route", spec, x, weight, bias=bias, selection_bias=selection_bias)


patches.call_directly_from_inductor(torch.ops.fxprecision.route.inference, _directly)

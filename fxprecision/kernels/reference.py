"""The matmul and the routing in plain torch ops, from which each tail makes its reference."""

import torch
from torch import Tensor

from fxprecision.ir import dtypes, steps
from fxprecision.ir.spec import Routing, Spec

_BLOCK_ELEMENTS = 1 << 21  # of the weight, widened at one time


def rounded(tensor: Tensor, chain: list[torch.dtype]) -> Tensor:
    for dtype in chain:
        tensor = tensor.to(dtype)
    return tensor


def exact_dtype(device: torch.device) -> torch.dtype:
    """Return fp32, or fp64 where a global flag would let `mm` round fp32 operands."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    exact = backend.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    return torch.float32 if exact else torch.float64


def matmul(x: Tensor, weight: Tensor, spec: Spec) -> Tensor:
    """Return `x @ weight.T` before any step, widening one block of the weight at a time."""
    accumulate = dtypes.BY_NAME[spec.accumulate]
    work = torch.promote_types(accumulate, exact_dtype(x.device))
    (m, k), n = x.shape, weight.shape[0]
    depth = max(1, min(k, 8192))  # a long reduction is cut too, which keeps its error low
    rows = max(1, _BLOCK_ELEMENTS // depth)
    out = x.new_empty((m, n), dtype=work) if k else x.new_zeros((m, n), dtype=work)
    for k0 in range(0, k, depth):
        left = rounded(x[:, k0 : k0 + depth], spec.x_roundings(x.dtype)).to(work)
        for n0 in range(0, n, rows):
            block = weight[n0 : n0 + rows, k0 : k0 + depth]
            block = rounded(block, spec.w_roundings(weight.dtype)).to(work)
            # In place, which autocast leaves alone.
            out[:, n0 : n0 + rows].addmm_(left, block.T, beta=int(k0 > 0))
    return out.to(accumulate)


def logits(
    spec: Spec, sums: Tensor, bias: Tensor | None = None, per_token: Tensor | None = None
) -> Tensor:
    return steps.run(spec.steps, sums, bias, per_token).to(dtypes.BY_NAME[spec.out_dtype])


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.sort(dim=-1, descending=True, stable=True).indices[..., :count].contiguous()


def ranking(routing: Routing, logits: Tensor, selection_bias: Tensor | None) -> Tensor:
    """Return the numbers by which experts are ranked."""
    choice = steps.run(routing.choice, steps.widened(logits), selection_bias)
    if routing.groups == 1:
        return choice
    grouped = choice.unflatten(-1, (routing.groups, choice.shape[-1] // routing.groups))
    group_scores = grouped.topk(routing.group_top).values.sum(-1)
    dropped = torch.ones_like(group_scores, dtype=torch.bool)
    dropped = dropped.scatter(-1, _best(group_scores, routing.top_groups), False)
    return grouped.masked_fill(dropped.unsqueeze(-1), routing.fill).flatten(-2)


def chosen_values(
    routing: Routing, logits: Tensor, selection_bias: Tensor | None, ids: Tensor
) -> Tensor:
    """Return the input of `routing.final` for the experts `ids`."""
    if routing.values is None:
        return ranking(routing, logits, selection_bias).gather(-1, ids)
    return steps.run(routing.values, steps.widened(logits), selection_bias).gather(-1, ids)


def select(
    routing: Routing,
    logits: Tensor,
    selection_bias: Tensor | None = None,
    given: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return top-k weights and ids. A token keeps its `given` ids unless they are negative."""
    ids = _best(ranking(routing, logits, selection_bias), routing.top_k)
    ids = ids if given is None else given.where(given >= 0, ids)
    weights = steps.run(routing.final, chosen_values(routing, logits, selection_bias, ids))
    return weights.to(dtypes.BY_NAME[routing.out_dtype]), ids

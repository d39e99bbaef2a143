"""The tail that turns a token's logits into top-k weights and expert ids."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from fxprecision.ir import dtypes
from fxprecision.ir.spec import Routing, Spec
from fxprecision.ir.steps import COLUMN, Step
from fxprecision.kernels import reference
from fxprecision.kernels.problem import Named, Problem, Result, power_of_two
from fxprecision.kernels.tails import base
from fxprecision.kernels.tails.base import PER_COLUMN, Fragment, Operand, Tail, Trial
from fxprecision.kernels.tails.store import store_line


def routing_of(spec: Spec) -> Routing:
    if spec.routing is None:
        raise ValueError("the route kernel cannot run a spec without routing")
    return spec.routing


def _some_given(trial: Trial) -> Tensor:
    ids = trial.normal(trial.m, trial.n).topk(routing_of(trial.spec).top_k).indices
    ids[1::2] = -1
    return ids


class Route(Tail):
    """Returns top-k weights, ids and logits; the logits have no columns unless they are kept.

    `given` ids take the place of the choice, wherever they are not negative.
    """

    name, routes = "route", True
    operands: ClassVar = {
        "bias": PER_COLUMN,
        "selection_bias": PER_COLUMN,
        "given": Operand(
            lambda spec, m, n, k: (m, routing_of(spec).top_k), _some_given, (torch.int64,)
        ),
    }

    def check_spec(self, spec: Spec, columns: int, named: Named) -> None:
        super().check_spec(spec, columns, named)
        routing = routing_of(spec)
        if reason := routing.unsupported_reason(columns):
            raise ValueError(reason)
        base.require(routing.all_steps(), named, {COLUMN: "selection_bias"})
        base.require(routing.final, {}, {})

    def allocate(self, spec: Spec, x: Tensor, n: int) -> dict[str, Tensor]:
        routing, m = routing_of(spec), x.shape[0]
        return {
            "weights": x.new_empty((m, routing.top_k), dtype=dtypes.BY_NAME[routing.out_dtype]),
            "ids": x.new_empty((m, routing.top_k), dtype=torch.int64),
            "out": x.new_empty((m, n * routing.keep_logits), dtype=dtypes.BY_NAME[spec.out_dtype]),
        }

    def result(
        self, spec: Spec, results: dict[str, Tensor], named: Named, n: int
    ) -> tuple[Tensor, ...]:
        return tuple(results.values())

    def reference(self, spec: Spec, x: Tensor, weight: Tensor, **named: Tensor) -> Result:
        routing = routing_of(spec)
        bias, selection_bias = named.pop("bias", None), named.pop("selection_bias", None)

        def compute(x: Tensor, given: Tensor | None = None) -> tuple[Tensor, ...]:
            logits = reference.logits(spec, reference.matmul(x, weight, spec), bias)
            kept = logits if routing.keep_logits else logits.new_empty((len(x), 0))
            return *reference.select(routing, logits, selection_bias, given), kept

        if spec.batch_invariant and len(x) > 1:
            return tuple(map(torch.cat, zip(*base.row_by_row(compute, x, named), strict=True)))
        return compute(x, **named)

    def fragment(self, problem: Problem) -> Fragment:
        routing = routing_of(problem.spec)
        k, slots = routing.top_k, power_of_two(routing.top_k)
        loads, body, *_ = base.logits_fragment(problem)
        loads += base.vector_loads(problem, selection_bias=COLUMN)
        loads += [f"slot = tl.arange(0, {slots})[None, :]", f"used = slot < {k}"]
        given = "None"
        if problem.has("given"):
            given = "given"
            loads.append(f"given = tl.load(GIVEN + rows * {k} + slot, mask=live & used, other=-1)")

        def lines(chain: tuple[Step, ...], tile: str) -> list[str]:
            return base.step_lines(problem, chain, tile, "selection_bias")

        shared = 0  # steps that ranking and weights have in common run once
        for ours, theirs in zip(routing.choice, routing.values or (), strict=False):
            if ours != theirs:
                break
            shared += 1
        body += [store_line(problem)] * routing.keep_logits
        body += [*lines(routing.choice[:shared], "z"), "choice = z"]
        body += lines(routing.choice[shared:], "choice")
        if routing.groups > 1:
            size = power_of_two(problem.n // routing.groups)
            counts = f"{size}, {routing.group_top}, {routing.top_groups}"
            body.append(f"kept = device.kept_by_group(choice, real, {counts})")
            body.append(f"choice = tl.where(kept, choice, {base.literal(routing.fill)})")
        values = "choice" if routing.values is None else "z"
        body += [
            *lines((routing.values or ())[shared:], "z"),
            f"mix, ids = device.top_k(choice, {values}, cols, real, {given}, {k}, {slots})",
            *base.step_lines(problem, routing.final, "mix", "", "used"),
            f"at = rows * {k} + slot",
            f"tl.store(WEIGHTS + at, mix.to(tl.{routing.out_dtype}), mask=live & used)",
            "tl.store(IDS + at, ids.to(tl.int64), mask=live & used)",
        ]
        return Fragment(loads, body)

    def pairs(self, got: Sequence[Tensor], want: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Return the rows whose ids agree. Two right answers may differ at a rare near tie."""
        agree = (got[1] == want[1]).all(-1)
        if (~agree).sum() > min(len(agree) - 1, 2 + len(agree) // 16):
            return [(agree.double(), torch.ones_like(agree).double())]
        return [(got[i][agree], want[i][agree]) for i in (0, 2)]

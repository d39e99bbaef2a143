"""Cutting one site out of a recorded run, so that it can run again under any rule."""

import copy
import statistics
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fxprecision.passes import apply_policy, runner
from fxprecision.passes.context import Context, Found
from fxprecision.passes.graph import nodes
from fxprecision.passes.graph.choices import choices_of
from fxprecision.passes.graph.nodes import call_of
from fxprecision.policy.model import Policy, Rule
from fxprecision.semantics import region
from fxprecision.semantics.matmuls import Gemm
from fxprecision.tracing.recording import RecordedView, Recorder


class Outcome(NamedTuple):
    logits: Tensor | None = None  # a head's
    ids: Tensor | None = None  # a router's, as [tokens, chosen]
    ranked: Tensor | None = None  # the numbers that the ids were chosen by


def modules_of(found: Found) -> set[str]:
    """Return the modules whose values a rerun of this site needs."""
    members = (*found.region, *found.selections)
    return {node.meta["modules"][-1] for node in members if node.meta.get("modules")}


class Rerun:
    """One site under one rule, or as the model has it if the rule is None."""

    def __init__(
        self, recorder: Recorder, found: Found, policy: Policy, rule: Rule | None, fused: bool
    ) -> None:
        assert found.parts is not None
        self._graph, self._inputs = Graph(), dict[Node, Tensor]()
        self._router = found.site.role == "router"
        picks = choices_of(found) if self._router else []
        phase = region.WEIGHTS if self._router else region.LOGITS
        ends = [n for n, p in found.region.items() if p == phase and nodes.is_float(n)]
        self._count = len(picks)
        ranks = bool(picks) and call_of(picks[0][0]).name in ("topk", "sort", "argsort")
        self._chosen = (nodes.width(picks[0][1]) or 1) if ranks else 1
        results = [*(ids for _, ids in picks), *ends[-1:]]
        copies = self._copy(recorder, found, results)
        self._graph.output([copies[node] for node in results])
        self._selection = copies[picks[0][0]] if picks and not fused else None
        if rule is None:
            return
        own = Found(
            copy.deepcopy(found.site),
            copies[found.gemm],
            Gemm._make(torch.fx.map_arg(tuple(found.parts), copies.__getitem__)),
            copies.get(found.leaf, found.leaf),
            {copies[n]: p for n, p in found.region.items() if n in copies},
            bias=copies.get(found.bias) if found.bias else None,
            rule=rule,
        )
        context = Context(RecordedView(self._graph, self._inputs, None, {}), policy, found=[own])
        apply_policy.rewrite(context, own)
        if fused:
            runner.run(context, runner.FUSIONS)

    def _copy(self, recorder: Recorder, found: Found, results: list[Node]) -> dict[Node, Node]:
        last = max(results, default=found.gemm)
        inside = {found.gemm, *nodes.downstream(found.gemm, lambda node: node < last)}
        values = {**recorder.values, **recorder.inputs}
        for operand in (*found.gemm.all_input_nodes, *filter(None, [found.bias])):
            source = nodes.operand(operand, found.gemm)
            inside.update(source.path if source.base in values else ())
        needed, pending = set(), [found.gemm, *results]
        while pending:
            if (node := pending.pop()) not in needed:
                needed.add(node)
                pending += node.all_input_nodes if node in inside or node not in values else ()
        copies: dict[Node, Node] = {}
        given = {node for node in needed if node not in inside and node in values}
        for node in sorted(given):
            copies[node] = self._graph.placeholder(node.name)
            copies[node].meta["example_value"] = nodes.value_of(node)
            self._inputs[copies[node]] = values[node]
        for node in sorted(needed - given):
            copies[node] = self._graph.node_copy(node, copies.__getitem__)
        return copies

    def _evaluate(self) -> dict[Node, Any]:
        values: dict[Node, Any] = dict(self._inputs)
        for node in self._graph.nodes:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "call_method":
                values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
            elif node.op == "call_function":
                values[node] = node.target(*args, **kwargs)
            elif node.op == "output":
                values[node] = args[0]
        return values

    @torch.no_grad()
    def run(self) -> Outcome:
        values = self._evaluate()
        results = values[self._graph.output_node()]
        if not self._router:
            return Outcome(logits=results[-1])
        if not self._count:
            return Outcome()  # its experts are given, not chosen
        picks = [ids.reshape(-1, self._chosen) for ids in results[: self._count]]
        ranked = None if self._selection is None else values[self._selection.args[0]]  # type: ignore[index]
        return Outcome(
            None,
            torch.cat(picks, 1),
            None if ranked is None else ranked.reshape(-1, ranked.shape[-1]),
        )

    @torch.no_grad()
    def milliseconds(self) -> float:
        on_gpu, times = any(value.is_cuda for value in self._inputs.values()), []
        for _ in range(3):
            if on_gpu:
                torch.cuda.synchronize()
            start = time.perf_counter()
            self._evaluate()
            if on_gpu:
                torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1e3)
        return statistics.median(times)

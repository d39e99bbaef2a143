"""Put every call of the body that rounds under the op table, and report on them.

Before:                        After:
    y = linear(x, w)               y = call("linear", "auto", False, x, w)
    p = y.softmax(-1)              p = call("Tensor.softmax", "auto", False, y, -1)
    z = p @ v                      z = call("matmul", "auto", True, p, v)

The second argument names the kernels, and the third says that a matmul sums over keys. Traced to
ATen, each op becomes `fxprecision::body`. A bound model's graph comes with these calls in place.
Where the compiler keeps every rounding, the call is `fused_call`, whose steps it can fuse.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.node import Target

from fxprecision._torch import dispatcher
from fxprecision.aliases import Args, Kwargs
from fxprecision.body import safe_ops, sharding, table, torch_calls
from fxprecision.body.override import Census
from fxprecision.body.written_out import Shares
from fxprecision.errors import PolicyError
from fxprecision.kernels.body import choice
from fxprecision.ops import sharded
from fxprecision.passes.context import Context
from fxprecision.passes.findings import unmatched_body_rules
from fxprecision.passes.graph import nodes
from fxprecision.policy.model import kernel_at
from fxprecision.report.bound import policy_of
from fxprecision.report.sites import Body, Finding, merged
from fxprecision.semantics import calls
from fxprecision.semantics.names import family, plain_path

_OPENED = "fxprecision_body"  # in a node's meta: the kernel and the order that its `call` named


def open_calls(context: Context) -> None:
    """Give a bound model's calls their own functions back, so that a loss can be recognised."""
    for graph in context.graphs if context.lowered("lm_head") else ():
        for node in graph.find_nodes(op="call_function", target=torch_calls.call):
            key, *node.meta[_OPENED] = node.args[:3]
            node.target, node.args = torch_calls.function_of(key), node.args[3:]


def lower_body(context: Context) -> None:
    view, shares, counted = context.view, Shares(), dict[str, Census]()
    rows, findings, kernels, paths = Counter[str](), list[Finding](), set[str](), set[str]()
    bound = not view.whole and any(policy_of(root) == context.policy for root in view.roots)
    for node in _calls_in(context.graphs[0]):
        paths.add(path := view.path_of(node))
        kernel = kernel_at(context.policy, path, context.kernel)
        function, args = node.target, node.args
        lowered = node.meta.get(_OPENED)
        if function is torch_calls.call:
            function, lowered, args = torch_calls.function_of(args[0]), args[1:3], args[3:]  # type: ignore[arg-type]
        if lowered:
            kernel = context.kernel if lowered[0] == "auto" else lowered[0]
        name = "" if dispatcher.is_higher_order(function) else calls.name_of(function)
        values = calls.operands(calls.Call(name, map_arg(args, nodes.value_of), {}))  # type: ignore[arg-type]
        ordered = lowered[1] if lowered else shares.orders(name, values)
        shares.note(name, values, nodes.value_of(node))
        tensors = [value for value in values if isinstance(value, Tensor)]
        needs_no_kernel = torch_calls.moves(name) or _is_ours(function) or (name and not tensors)
        if name == "fxprecision::scan":
            rows["scan"] += 1
        if kernel is None or (needs_no_kernel and not lowered):
            continue
        census = _census(function, args, node.kwargs, counted)
        rows.update(row for row in census.rows if row != table.ELEMENTWISE.name)
        findings += [Finding(path, *refusal) for refusal in census.refused]
        # Dynamo keeps a DTensor's own collectives out of sight, but not the terms that they add.
        if view.faithful and sharded.is_partial(nodes.value_of(node)):
            if name not in sharding.CALLS and not any(map(sharded.is_partial, tensors)):
                findings.append(Finding(path, name, safe_ops.SUM_OF_RANKS))
        kernels.add(kernel)
        if name and view.faithful and (lowered or not bound):
            node.args = (torch_calls.key_of(function), kernel, ordered, *args)
            fuses = kernel == "auto" and all(context.fuses_on(t.device) for t in tensors)
            node.op = "call_function"
            node.target = torch_calls.fused_call if fuses else torch_calls.call
    findings += _of_sites(context)
    if view.partial and not bound:
        why = "Dynamo may leave code to torch's own kernels there; fxprecision.apply covers it"
        findings.append(Finding("", "a graph break", why))
    if not bound:
        _check_patterns(context, paths)
    devices = {t.device for t in view.tensors.values() if t.is_floating_point() and t.dim()}
    families = {choice.family(kernel, device) for kernel in kernels for device in devices}
    context.body = Body(", ".join(sorted(families)), rows, merged(findings))
    context.warnings += [] if bound else map(str, context.body.findings)


def _calls_in(graph: Graph) -> Iterator[Node]:
    """Yield the calls of the forward pass in order, those of checkpoints and functions too."""
    nested = dict(nodes.nested_calls(graph)[::-1])
    for node in list(graph.nodes):
        if dispatcher.is_higher_order(node.target) and node.target.name() in safe_ops.TRANSPARENT:
            yield from _calls_in(nested[node])
        elif node.op in ("call_function", "call_method") and node.target is not getattr:
            yield node


def _is_ours(function: Target) -> bool:
    return str(getattr(function, "__module__", "")).startswith("fxprecision.")


def _census(function: Target, args: Args, kwargs: Kwargs, counted: dict[str, Census]) -> Census:
    """Return what the table makes of a call, from a run on tensors without values."""

    def size(value: Any) -> int:
        return hint if isinstance(hint := dispatcher.size_hint(value), int) else 2

    def without_values(node: Node) -> Any:
        value = nodes.value_of(node)
        if isinstance(value, Tensor):
            return torch.empty([*map(size, value.shape)], dtype=value.dtype, device="meta")
        return 1.5 if isinstance(value, torch.SymFloat) else size(value)

    census = Census()
    if dispatcher.is_higher_order(function):
        census.refuse(function.name(), safe_ops.REASONS.get(function.name(), safe_ops.FUSED))
        return census
    with dispatcher.real_tensors():
        args, kwargs = map_arg((args, kwargs), without_values)  # type: ignore[misc]
        if (key := repr((function, args, kwargs))) not in counted:
            counted[key] = census
            with contextlib.suppress(Exception):  # an op is noted before it finds no values
                method = getattr(Tensor, function) if isinstance(function, str) else function
                torch_calls.run(census, method, args, kwargs)
    return counted[key]


def _of_sites(context: Context) -> list[Finding]:
    """A site that has no rule runs as part of the body. One that has must ask for invariance."""
    return [
        Finding(found.site.module, "fxprecision::linear", "its rule lacks batch_invariant: true")
        for found in context.lowered()
        if found.rule and not found.rule.batch_invariant and found.rule.compute_dtype != "float64"
    ]


def _check_patterns(context: Context, paths: set[str]) -> None:
    """Dynamo reuses a graph for every module of the same form, whatever its path."""
    view, policy = context.view, context.policy
    named = (path for root in view.roots[:1] for path, _ in root.named_modules())
    everything = [plain_path(path) for path in named]
    context.warnings += unmatched_body_rules(policy, view.roots)
    here = {family(path): path for path in paths}
    for other in everything if context.strict and not view.whole else ():
        own = here.get(family(other))
        if own and other not in paths and kernel_at(policy, own) != kernel_at(policy, other):
            raise PolicyError(
                f"the policy treats {own} and {other} differently, but one compiled graph may "
                "serve both; bind the policy to the model with fxprecision.apply(model, policy=...)"
            )

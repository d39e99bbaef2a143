"""Checking that a pass kept the program's meaning, and undoing it if not.

Whatever the pass changed is run afresh on fake tensors, so that no fake tensor that it made is
trusted. Each value that then leaves a region must have the shape, `requires_grad` and aliasing
that it had, and either its old dtype or the one that the policy promises.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.node import Target

from fxprecision._torch import dispatcher
from fxprecision.aliases import Args, Kwargs
from fxprecision.errors import first_line
from fxprecision.ir import dtypes
from fxprecision.passes.context import Context, Found
from fxprecision.passes.graph import boundaries, nodes
from fxprecision.passes.graph.nodes import call_of, tensors_in
from fxprecision.report.sites import Site
from fxprecision.semantics import calls, region
from fxprecision.semantics.matmuls import Gemm


class Was(NamedTuple):
    target: Target
    args: Args
    kwargs: Kwargs
    value: Any  # the fake tensor


class Snapshot:
    """The graphs and sites as they stood before a pass: to compare with, and to go back to."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.nodes = {
            node: Was(node.target, node.args, node.kwargs, nodes.value_of(node))
            for graph in context.graphs
            for node in graph.nodes
        }
        self.found = [dataclasses.replace(each, site=_copied(each.site)) for each in context.found]

    def changed(self, node: Node) -> bool:
        """Whether a node is new, or has another target or other arguments."""
        was = self.nodes.get(node)
        if was is None or was.target != node.target:
            return True
        return was.args is not node.args or was.kwargs is not node.kwargs

    def restore(self) -> None:
        """Put the graphs and sites back as they were. An erased node comes back as a new one."""
        now: dict[Node, Node] = {}
        for node, was in self.nodes.items():
            args, kwargs = map_arg((was.args, was.kwargs), now.__getitem__)  # type: ignore[misc]
            end = node.graph.output_node()
            if nodes.in_graph(node):
                now[node] = node
                node.target, node.args, node.kwargs = was.target, args, kwargs
                if node is not end:
                    end.prepend(node)
            else:
                with node.graph.inserting_before(end):
                    now[node] = node.graph.create_node(node.op, was.target, args, kwargs, node.name)
                now[node].meta = node.meta
            if was.value is not None:
                now[node].meta["example_value"] = was.value
        kept = set(now.values())
        for graph in self._context.graphs:
            for node in reversed(graph.nodes):
                if node not in kept:
                    graph.erase_node(node)

        def follow(value: Any) -> Any:
            return map_arg(value, lambda node: now.get(node, node))

        for found, was_found in zip(self._context.found, self.found, strict=True):
            vars(found.site).update(vars(_copied(was_found.site)))
            found.lowered, found.selections = was_found.lowered, follow(was_found.selections)
            found.gemm, found.bias = follow((was_found.gemm, was_found.bias))
            found.parts = was_found.parts and Gemm(*follow(tuple(was_found.parts)))
            found.region = {now.get(node, node): phase for node, phase in was_found.region.items()}


def _copied(site: Site) -> Site:
    twin = dataclasses.replace(site)
    vars(twin).update({k: v.copy() for k, v in vars(site).items() if isinstance(v, list | dict)})
    return twin


# Their results follow from their operands alone, with no effect on the compilation around them.
_RUNNABLE = nodes.PURE | calls.GEMMS | calls.LOSSES | {"values", "indices"}
_TRANSPARENT = calls.VIEWS | calls.CASTS | calls.QUERIES | {"values", "indices"}


class Violation(Exception):
    """The message says what would change, for the report."""


def verify(context: Context, before: Snapshot, retypes: bool) -> None:
    """Raise `Violation`, or else store the new fake tensors. Only `retypes` may change a dtype."""
    for graph in context.graphs:
        if any(map(before.changed, graph.nodes)):
            _Check(context, before, retypes).run(graph)


def _looks(value: object) -> list[tuple[torch.dtype, bool, list[str]]]:
    return [(t.dtype, t.requires_grad, [str(size) for size in t.shape]) for t in tensors_in(value)]


def _same_shape(old: Tensor, new: Tensor) -> bool:
    """Symbolic sizes are compared by their present values, which adds no guard."""
    return [*map(dispatcher.size_hint, old.shape)] == [*map(dispatcher.size_hint, new.shape)]


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    return dispatcher.local_shard(tensor).untyped_storage()


def _inputs(args: Args, kwargs: Kwargs) -> list[Node]:
    found: list[Node] = []
    map_arg((args, kwargs), found.append)  # type: ignore[arg-type]
    return found


class _Check:
    def __init__(self, context: Context, before: Snapshot, retypes: bool) -> None:
        self._context, self._before, self._retypes = context, before, retypes
        self._fresh: dict[Node, Any] = {}
        self._leaving: dict[tuple[Node, Node], tuple[Tensor, Tensor]] = {}
        self._written: list[torch.UntypedStorage] = []  # the old storages that calls write to
        self._sites = {node: found for found in before.found for node in found.region}
        self._ops = {found.gemm for found in context.found}

    def _old(self, node: Node) -> Any:
        was = self._before.nodes.get(node)
        return None if was is None else was.value

    def _value(self, node: Node) -> Any:
        return self._fresh.get(node, nodes.value_of(node))

    def run(self, graph: Graph) -> None:
        for node, was in self._before.nodes.items():
            is_a_call = node.op.startswith("call")
            if is_a_call and calls.parse(was.target, was.args, was.kwargs).in_place:
                targets = _inputs(was.args[:1], {})
                self._written += [_storage(t) for n in targets for t in tensors_in(self._old(n))]
        differing: set[Node] = set()
        for node, modes in _with_modes(graph):
            changed = self._before.changed(node)
            if not changed and not differing.intersection(node.all_input_nodes):
                continue
            name = call_of(node).name
            inside = node in self._ops or (self._retypes and node in self._sites)
            if node in self._before.nodes and not inside and name not in _TRANSPARENT:
                self._compare_inputs(node)
            ours = node in self._ops or node not in self._before.nodes or name == nodes.FIRM_CAST
            if node.op.startswith("call") and (ours or name in _RUNNABLE):
                self._fresh[node] = self._evaluate(node, modes)
                aliases = name in _TRANSPARENT or call_of(node).in_place or ours
                if aliases or _looks(self._fresh[node]) != _looks(self._old(node)):
                    differing.add(node)
                else:
                    del self._fresh[node]
        self._compare_aliasing()
        for node, value in self._fresh.items():
            if tensors_in(value):
                node.meta["example_value"] = value

    def _evaluate(self, node: Node, modes: tuple[bool, list[Args]]) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), self._value)  # type: ignore[misc]
        call = call_of(node)
        given = [t for n in node.all_input_nodes for t in tensors_in(self._value(n))]
        if call.name in calls.QUERIES or not given:
            return nodes.value_of(node)
        indexed = call.name in ("getitem", "index", "setitem", "index_put")
        masked = indexed and any(t.dtype == torch.bool for t in given)
        if call.in_place or masked:  # running it would change a fake tensor, or make a new symbol
            learns = modes[0] and any(t.requires_grad for t in given)
            if nodes.value_of(node) is None:
                return None
            first: Any = args[0]
            like = first if call.in_place else nodes.retyped(nodes.value_of(node), first.dtype)
            return like if like.requires_grad == learns else like.detach().requires_grad_(learns)
        with contextlib.ExitStack() as stack:
            stack.enter_context(dispatcher.faking(given))
            stack.enter_context(torch.set_grad_enabled(modes[0]))
            for arguments in modes[1]:
                stack.enter_context(torch.autocast(*arguments))
            try:
                if node.op == "call_method":
                    return getattr(args[0], str(node.target))(*args[1:], **kwargs)
                return node.target(*args, **kwargs)  # type: ignore[operator]
            except Exception as error:
                raise Violation(f"{call.name} would fail ({first_line(error)})") from None

    def _compare_inputs(self, reader: Node) -> None:
        was = self._before.nodes[reader]
        what = "the result" if reader.op == "output" else f"an operand of {call_of(reader).name}"
        olds, news = _inputs(was.args, was.kwargs), _inputs(reader.args, reader.kwargs)
        if len(olds) != len(news):
            raise Violation(f"{what} would be lost")
        for source, now in zip(olds, news, strict=True):
            pairs = zip(tensors_in(self._old(source)), tensors_in(self._value(now)), strict=False)
            for old, new in pairs:
                self._leaving[source, now] = old, new
                if old is new:
                    continue
                if not _same_shape(old, new):
                    raise Violation(
                        f"{what} would have the shape {[*new.shape]}, not {[*old.shape]}"
                    )
                # Dynamo's fake tensor shows the state after every write, so it proves nothing then.
                if old.requires_grad != new.requires_grad and not self._is_written(old):
                    raise Violation(
                        f"{what} would {'gain' if new.requires_grad else 'lose'} its gradient"
                    )
                if new.dtype not in (allowed := self._promised(source, reader, old.dtype)):
                    wanted = " or ".join(sorted(map(dtypes.name, allowed)))
                    raise Violation(
                        f"{what} would have the dtype {dtypes.name(new.dtype)}, not {wanted}"
                    )

    def _is_written(self, old: Tensor) -> bool:
        return any(_storage(old) is storage for storage in self._written)

    def _promised(self, source: Node, reader: Node, old: torch.dtype) -> set[torch.dtype]:
        """Return the dtypes in which `reader` may get the value that came from `source`."""
        if not self._retypes or not old.is_floating_point:
            return {old}
        while source not in self._sites:
            was = self._before.nodes[source]
            name = calls.parse(was.target, was.args, was.kwargs).name if was.args else ""
            if name not in calls.VIEWS or not isinstance(was.args[0], Node):
                return set(dtypes.FLOATS)  # past the region, as a loss is: possibly wider
            source = was.args[0]
        found: Found = self._sites[source]
        pairs = zip(self._before.found, self._context.found, strict=True)
        now = next(new for old, new in pairs if old is found)
        if found.region[source] == region.WEIGHTS and reader.op == "output":
            return {old}
        if not now.lowered or found.lowered or not (now.rule and now.rule.output_dtype):
            return set(dtypes.FLOATS)
        wide = dtypes.BY_NAME[now.site.after["logits"]]
        if reader.op == "output" and not boundaries.needs_narrow(self._context, now, reader):
            exact = found.region[source] == region.LOGITS and old != torch.float64
            return {wide} if exact else {wide, old, torch.promote_types(wide, old)}
        return {old, wide, torch.promote_types(wide, old)}

    def _compare_aliasing(self) -> None:
        pairs = [(old, new, _storage(old), _storage(new)) for old, new in self._leaving.values()]
        moved = [pair for pair in pairs if pair[2] is not pair[3]]
        for (old, new, was, now), (_, other, other_was, other_now) in product(moved, pairs):
            if now is other_now and was is not other_was:
                raise Violation("two tensors that were apart would share memory")
            parted = was is other_was and now is not other_now and new.dtype == other.dtype
            if parted and (self._is_written(old) or not self._retypes):
                raise Violation("two tensors that shared memory would be apart")


def _with_modes(graph: Graph) -> Iterator[tuple[Node, tuple[bool, list[Args]]]]:
    """Yield each node with whether gradients are on there, and the autocasts around it."""
    gradients, autocasts, outside = torch.is_grad_enabled(), list[Args](), list[bool]()
    for node in list(graph.nodes):
        name = call_of(node).name
        if name == "_set_grad_enabled":
            gradients = bool(node.args[0])
        elif name == "_enter_inference_mode":
            outside.append(gradients)
            gradients = not node.args[0]
        elif name == "_exit_inference_mode" and outside:
            gradients = outside.pop()
        elif name == "_enter_autocast":
            autocasts = [*autocasts, node.args]
        elif name == "_exit_autocast":
            autocasts = autocasts[:-1]
        yield node, (gradients, autocasts)

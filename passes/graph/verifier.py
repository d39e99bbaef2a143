"""Checking that a pass kept the program's meaning.

Whatever the pass changed is run afresh on fake tensors, so that no fake tensor that it made is
trusted. Each value that then leaves a region must have the shape, `requires_grad` and aliasing
that it had, and either its old dtype or the one that the policy promises.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from fxprecision import torch_private
from fxprecision.errors import first_line
from fxprecision.ir import dtypes
from fxprecision.passes.context import Context, Found
from fxprecision.passes.graph import boundaries, nodes
from fxprecision.passes.graph.nodes import call_of
from fxprecision.passes.graph.snapshot import Snapshot
from fxprecision.semantics import calls, region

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


def _tensors(value: Any) -> list[Tensor]:
    items = value if isinstance(value, tuple | list) else [value]
    return [item for item in items if isinstance(item, Tensor)]


def _looks(value: Any) -> list[Any]:
    return [(t.dtype, t.requires_grad, [str(size) for size in t.shape]) for t in _tensors(value)]


def _same_shape(old: Tensor, new: Tensor) -> bool:
    """Symbolic sizes are compared by their present values, which adds no guard."""
    return [*map(torch_private.size_hint, old.shape)] == [*map(torch_private.size_hint, new.shape)]


def _storage(tensor: Tensor) -> Any:
    return torch_private.local_shard(tensor).untyped_storage()


def _inputs(args: Any, kwargs: Any) -> list[Node]:
    found: list[Node] = []
    map_arg((args, kwargs), found.append)  # type: ignore[arg-type]
    return found


class _Check:
    def __init__(self, context: Context, before: Snapshot, retypes: bool) -> None:
        self._context, self._before, self._retypes = context, before, retypes
        self._fresh: dict[Node, Any] = {}
        self._leaving: dict[tuple[Node, Node], tuple[Tensor, Tensor]] = {}
        self._written: list[Any] = []  # the old storages that calls write to
        self._sites = {node: found for found in before.found for node in found.region}
        self._ops = {found.gemm for found in context.found}

    def _old(self, node: Node) -> Any:
        was = self._before.nodes.get(node)
        return None if was is None else was.value

    def _value(self, node: Node) -> Any:
        return self._fresh.get(node, nodes.value_of(node))

    def run(self, graph: Graph) -> None:
        for node, was in self._before.nodes.items():
            if (
                node.op.startswith("call")
                and calls.parse(was.target, was.args, was.kwargs).in_place
            ):
                targets = _inputs(was.args[:1], {})
                self._written += [_storage(t) for n in targets for t in _tensors(self._old(n))]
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
            if _tensors(value):
                node.meta["example_value"] = value

    def _evaluate(self, node: Node, modes: tuple[bool, list[Any]]) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), self._value)  # type: ignore[misc]
        call = call_of(node)
        given = [t for n in node.all_input_nodes for t in _tensors(self._value(n))]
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
            stack.enter_context(torch_private.faking(given))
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
            pairs = zip(_tensors(self._old(source)), _tensors(self._value(now)), strict=False)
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
        now = next(
            b for a, b in zip(self._before.found, self._context.found, strict=True) if a is found
        )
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
        for (old, new, was, now), (_, other, other_was, other_now) in itertools.product(
            moved, pairs
        ):
            if now is other_now and was is not other_was:
                raise Violation("two tensors that were apart would share memory")
            parted = was is other_was and now is not other_now and new.dtype == other.dtype
            if parted and (self._is_written(old) or not self._retypes):
                raise Violation("two tensors that shared memory would be apart")


def _with_modes(graph: Graph) -> Iterator[tuple[Node, tuple[bool, list[Any]]]]:
    """Yield each node with whether gradients are on there, and the autocasts around it."""
    gradients, autocasts, outside = torch.is_grad_enabled(), list[Any](), list[bool]()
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

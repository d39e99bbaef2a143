"""Reading and editing FX nodes."""

import heapq
import re
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import Target

from fxprecision._torch.dispatcher import statically_known_true
from fxprecision.aliases import Args
from fxprecision.ir import dtypes
from fxprecision.ir.spec import Spec, decode
from fxprecision.semantics import calls
from fxprecision.semantics.calls import Call

FIRM_CAST = "fxprecision::cast"
FUNCTION = "autograd_function_apply"  # an `autograd.Function`, as a forward and a backward graph
PURE = frozenset().union(
    calls.QUERIES, calls.CASTS, calls.VIEWS, calls.STEPS, calls.REDUCTIONS, calls.GATHERS,
    calls.SCORINGS - {"dropout", "gumbel_softmax"}, calls.SELECTIONS - {"multinomial"},
    (calls.LIKES | calls.NEWS) - calls.RANDOMS, calls.SCATTERS, calls.JOINS,
    {FIRM_CAST, "bool", "logical_not", "eq", "zeros", "empty", "full", "ones"},
)  # fmt: skip


def call_of(node: Node) -> Call:
    if node.op in ("call_function", "call_method"):
        return calls.parse(node.target, node.args, dict(node.kwargs))
    return Call(node.op, node.args, dict(node.kwargs))


def value_of(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def tensor_of(node: object) -> Any:
    """Return a fake tensor with the node's dtype and shape, or None if it is no tensor."""
    value = value_of(node)
    return value if isinstance(value, Tensor) else None


def is_float(node: object) -> bool:
    tensor = tensor_of(node)
    return tensor is not None and tensor.is_floating_point()


def tensors_in(value: object) -> list[Tensor]:
    """Return a call's result as a list, whether it is one tensor or several."""
    items = value if isinstance(value, tuple | list) else [value]
    return [item for item in items if isinstance(item, Tensor)]


def carries_floats(node: object) -> bool:
    return any(tensor.is_floating_point() for tensor in tensors_in(value_of(node)))


def width(node: object) -> int | None:
    """Return the last size of a tensor node, if that is a constant."""
    tensor = tensor_of(node)
    if tensor is None or tensor.dim() == 0:
        return None
    size = tensor.shape[-1]
    return size if isinstance(size, int) else size.node.maybe_as_int()


def retyped(value: object, dtype: torch.dtype) -> Any:
    """Return a fake tensor like `value` whose floating tensors have `dtype`."""
    if isinstance(value, tuple | list):
        return tuple(retyped(item, dtype) for item in value)
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return value
    with torch.enable_grad():
        return value.to(dtype)


def insert(before: Node, target: Target, args: Args, value: object) -> Node:
    """Add a call, or a method call if `target` is a name, with the origin of `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.create_node(
            "call_method" if isinstance(target, str) else "call_function", target, args
        )
    origin = ("nn_module_stack", "stack_trace", "modules", "line")
    node.meta = {key: before.meta[key] for key in origin if key in before.meta}
    node.meta["example_value"] = value
    return node


def _spec_position(op: Node) -> int:
    return next(i for i, arg in enumerate(op.args) if isinstance(arg, str) and arg[:1] == "{")


def spec_of(op: Node) -> Spec:
    """Return the spec of one of our ops."""
    return decode(op.args[_spec_position(op)])  # type: ignore[arg-type]


def set_spec(op: Node, spec: Spec) -> None:
    op.update_arg(_spec_position(op), spec.encode())


def detached(value: object, before: Node) -> Any:
    """Return `value` cut off from its gradient, if it has one."""
    tensor = tensor_of(value)
    if tensor is None or not tensor.requires_grad:
        return value
    return insert(before, "detach", (value,), tensor.detach())


def graphs_in(module: GraphModule) -> list[Graph]:
    """Return the module's graph and those nested in it, such as checkpointed blocks."""
    return [m.graph for m in module.modules() if isinstance(m, GraphModule)]


def nested_calls(graph: Graph) -> list[tuple[Node, Graph]]:
    """Return each call that runs a nested graph, with that graph."""
    return [
        (user, inner.graph)
        for node in graph.find_nodes(op="get_attr")
        if isinstance(inner := getattr(graph.owning_module, str(node.target), None), GraphModule)
        for user in node.users
    ]


def forward_of(call: Node) -> Graph:
    """Return the forward graph of a call named `FUNCTION`."""
    return getattr(call.graph.owning_module, call.args[0].target).graph  # type: ignore


def is_input(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def written_by(node: Node) -> list[Node]:
    """Return the values that a call writes to."""
    call = call_of(node)
    written: list[Any] = [call.args[0] if call.in_place and call.args else call.kwargs.get("out")]
    if "::" in call.name and value_of(node) is None:  # an op that is called for its effect
        written = node.all_input_nodes
    return [target for target in written if isinstance(target, Node)]


def link_mutations(graph: Graph) -> None:
    """Make later readers of a mutated tensor read the in-place call, which returns that tensor.

    Dynamo leaves `x.scatter_(...)` unused and goes on reading `x`. No value changes here.
    """
    for node in graph.nodes:
        call = call_of(node)
        target = call.args[0] if call.in_place else None
        if isinstance(target, Node) and tensor_of(node) is not None and not is_input(target):
            for user in [user for user in target.users if user > node]:
                user.replace_input_with(target, node)


def downstream(start: Node, passes: Callable[[Node], bool]) -> Iterator[Node]:
    """Yield the readers of `start` in graph order, and go on from those that `passes` accepts."""
    queue, seen = sorted(start.users), set(start.users)
    while queue:
        node = heapq.heappop(queue)
        onward = passes(node)
        yield node
        for user in node.users if onward else ():
            if user not in seen:
                seen.add(user)
                heapq.heappush(queue, user)


def upstream(end: Node) -> set[Node]:
    """Return `end` and all that it is computed from."""
    found, pending = {end}, [end]
    while pending:
        new = set(pending.pop().all_input_nodes) - found
        found |= new
        pending += new
    return found


def readers(node: Node) -> list[Node]:
    """Return the users of a node's values, as against its shape."""
    return [user for user in node.users if call_of(user).name not in calls.QUERIES]


def prune(
    candidates: Iterable[Node], replaced: Iterable[Node] = (), only: Container[Node] | None = None
) -> None:
    """Erase unused pure calls, and whatever only they used.

    An in-place call stays although nothing reads it, unless it is among `replaced`.
    With `only`, no other node goes.
    """
    stack, gone = sorted(candidates), set(replaced)
    while stack:
        node = stack.pop()
        call = call_of(node)
        pure = node in gone or (call.name in PURE and not call.in_place)
        if pure and in_graph(node) and not node.users and "out" not in call.kwargs:
            stack.extend(n for n in node.all_input_nodes if only is None or n in only)
            node.graph.erase_node(node)


def in_graph(node: Node) -> bool:
    return node.prev.next is node and node.next.prev is node


def storage_of(node: Node) -> Node:
    """Return the earliest node whose memory `node` may share."""
    while True:
        call = call_of(node)
        source = call.args[0] if call.args else None
        same = tensor_of(source) is not None and tensor_of(node) is not None
        kept = call.name in calls.CASTS and same and not calls.copies(call)
        kept = kept and tensor_of(source).dtype == tensor_of(node).dtype
        if not same or not (
            call.in_place or kept or call.name in calls.VIEWS - {"clone", "with_gradient_of"}
        ):
            return node
        node = source  # type: ignore[assignment]


def is_mutated(values: Iterable[object], start: Node, stop: Node, but: Iterable[Node] = ()) -> bool:
    """Whether a call after `start` and before `stop` may write to any of `values`."""
    storages, known = {storage_of(v) for v in values if isinstance(v, Node)}, set(but)
    node = start.next
    while start < node < stop:
        if node not in known and any(storage_of(t) in storages for t in written_by(node)):
            return True
        node = node.next
    return False


class Operand(NamedTuple):
    """A value as casts and views of an earlier one."""

    base: Node
    path: list[Node]  # from just after `base` to the value itself

    def casts(self) -> list[torch.dtype]:
        return [tensor_of(node).dtype for node in self.path if is_cast(node)]

    def holder(self) -> torch.dtype:
        """The dtype that the values have once exact widenings are set aside."""
        stored = tensor_of(self.base).dtype
        return [stored, *dtypes.roundings(stored, self.casts())][-1]


def is_cast(node: Node) -> bool:
    """Whether `node` only changes one of the four floating dtypes into another."""
    call = call_of(node)
    if call.name not in calls.CASTS and call.name != FIRM_CAST:
        return False
    source, result = tensor_of(call.args[0]), tensor_of(node)
    if source is None or result is None:
        return False
    return source.device == result.device and {source.dtype, result.dtype} <= set(dtypes.FLOATS)


def operand(node: Node, reader: Node) -> Operand:
    """Follow `node` up through casts and views, as far as `reader` could read instead."""
    path: list[Node] = []
    plain = calls.RESHAPES | calls.TRANSPOSES | calls.COPIES | {"getitem", "select"}
    while True:
        call = call_of(node)
        source = call.args[0] if call.args else None
        if call.in_place or not is_float(source) or not (is_cast(node) or call.name in plain):
            return Operand(node, path)
        if is_mutated([source, node], node, reader):
            return Operand(node, path)
        path.insert(0, node)
        node = source  # type: ignore[assignment]


def without_casts(found: Operand, before: Node) -> Node:
    """Return the base under the operand's views alone."""
    if not found.casts():
        return found.path[-1] if found.path else found.base
    value = found.base
    for node in found.path:
        if not is_cast(node) and call_of(node).name not in calls.COPIES:
            fake = retyped(value_of(node), tensor_of(value).dtype)
            value = repeat_view(node, value, before, fake)
    return value


def repeat_view(
    view: Node, source: Node, before: Node, value: object, last: int | None = None
) -> Node:
    """Apply `view` to another tensor, whose last size is `last` if that differs."""
    call = call_of(view)
    if call.name in ("view", "reshape"):  # the new source may have other strides
        sizes = list(calls.operands(call)[1:])
        if last is not None and sizes[-1] != -1:
            sizes[-1] = last
        return insert(before, "reshape", (source, sizes), value)
    if call.name == "squeeze":  # the new source may have other axes of size 1, such as top-1's
        old, new = tensor_of(call.args[0]).shape[:-1], list(tensor_of(view).shape[:-1])
        axes = []
        for axis, size in enumerate(old):
            is_one = statically_known_true(size == 1)
            if is_one and not (new and statically_known_true(new[0] == 1)):
                axes.append(axis)
            else:
                del new[0]
        return insert(before, "squeeze", (source, tuple(axes)), value) if axes else source
    node = insert(before, view.target, (source, *view.args[1:]), value)
    node.kwargs = view.kwargs
    return node


def source_line(node: Node) -> str | None:
    """Return `file:line` of the innermost user code behind a node."""
    if line := node.meta.get("line"):
        return f"{line[0]}:{line[1]}"
    frames = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    outside = [f for f in frames if not re.search(r"[/\\](torch|fxprecision)[/\\]", f[0])]
    return ":".join(outside[-1]) if outside else None

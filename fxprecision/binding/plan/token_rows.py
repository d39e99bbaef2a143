"""Which token each of a router's rows is, found by sending token numbers through a recorded run.

A number is `sequence * tokens + position`. Calls that move values, such as a transpose, a flatten
or a split, are repeated on the numbers. Any other call keeps them, if it keeps the axes along which
they vary. The result is a list of the `ORDERS` that fit, which then serve any batch and length.
"""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node, map_arg

from fxprecision._torch import dispatcher
from fxprecision.binding.runtime.sites import TokenInput
from fxprecision.passes.context import Context
from fxprecision.passes.graph import nodes
from fxprecision.passes.graph.nodes import call_of, tensor_of
from fxprecision.semantics import calls, matmuls, orders
from fxprecision.semantics.orders import BATCH_FIRST, BY_SEQUENCE, CACHES, ORDERS
from fxprecision.tracing import recording
from fxprecision.tracing.recording import Recorder

_REORDERS = calls.TRANSPOSES | calls.words("flip roll unfold as_strided pixel_shuffle im2col")
_MOVERS = (_REORDERS | calls.RESHAPES | calls.SPREADS | calls.JOINS | calls.GATHERS) | calls.words(
    """getitem narrow select index_select take masked_select split split_with_sizes tensor_split
    chunk unbind"""
)


class Numbers(NamedTuple):
    values: Tensor  # along a tensor's first axes; they are the same all along its others
    in_order: bool  # whether nothing on the way could have swapped the batch with the tokens

    def spread(self, shape: Sequence[int]) -> Tensor:
        return self.values[(..., *[None] * (len(shape) - self.values.dim()))].expand(shape)


class _Follower:
    """Works backwards from a node, along the residual stream wherever there is one."""

    def __init__(self, sources: list[Node], values: Tensor) -> None:
        self._known: dict[Node, Any] = dict.fromkeys(sources, Numbers(values, True))
        self._depths: dict[Node, int] = {}  # the residual stream is the shallower way into a sum
        for node in sources[0].graph.nodes:
            self._depths[node] = 1 + max((self._depths[n] for n in node.all_input_nodes), default=0)

    def at(self, node: Node) -> Any:
        known, pending = self._known, [node]
        while pending:
            moves = _moves(top := pending[-1])
            for parent in () if top in known else _parents(top, self._depths):
                if parent not in known:
                    pending.append(parent)
                    break
                if not moves and _keeps(top, parent, known[parent]):
                    known[top] = known[parent]
                    break
            else:
                if top not in known:
                    known[top] = self._moved(top) if moves else None
                pending.pop()
        return known[node]

    def _moved(self, node: Node) -> Numbers | list[Numbers] | None:
        given, name = [self._known.get(n) for n in node.all_input_nodes], call_of(node).name
        if given and isinstance(given[0], list):  # one of the parts of a split
            return given[0][node.args[1]]  # type: ignore[index]
        indexed = len(given) > 1 and name not in calls.JOINS and not name.endswith("_as")
        if indexed or not any(isinstance(each, Numbers) for each in given):
            return None  # the index has no values here

        def filled(operand: Node) -> Tensor:
            own, shape = self._known.get(operand), tensor_of(operand).shape
            return (own or Numbers(torch.tensor(-1).int(), True)).spread(shape).contiguous()

        args, kwargs = map_arg((node.args, node.kwargs), filled)  # type: ignore[misc]
        function = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
        in_order = name not in _REORDERS and all(each.in_order for each in given if each)
        result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            return Numbers(_compact(result), in_order)
        return [Numbers(_compact(part), in_order) for part in result]


def _is_lookup(node: Node) -> bool:
    """Whether it indexes a table by one tensor, as an embedding does."""
    by_a_tensor = call_of(node).name == "getitem" and tensor_of(node.args[1]) is not None
    return by_a_tensor and node.all_input_nodes[0].op == "placeholder"


def _moves(node: Node) -> bool:
    name = call_of(node).name
    of_a_pair = name == "getitem" and tensor_of(node.args[0]) is None  # such as a top-k's
    return _moves(node.args[0]) if of_a_pair else name in _MOVERS and not _is_lookup(node)  # type: ignore[arg-type]


def _parents(node: Node, depths: dict[Node, int]) -> list[Node]:
    name = call_of(node).name
    if name in calls.LIKES | calls.NEWS:
        return []
    if name in calls.SCATTERS | calls.CASTS or name.endswith("_as"):
        return node.all_input_nodes[:1]
    if _is_lookup(node):
        return node.all_input_nodes[1:]
    return sorted(node.all_input_nodes, key=lambda n: (not nodes.is_float(n), depths[n], n))


def _shape_of(node: Node) -> tuple[int, ...]:
    value = nodes.value_of(node)
    return getattr(value[0] if isinstance(value, tuple) and value else value, "shape", ())


def _keeps(node: Node, parent: Node, own: object) -> bool:
    if not isinstance(own, Numbers) or _shape_of(node)[: own.values.dim()] != own.values.shape:
        return False
    if call_of(node).name in calls.SELECTIONS:  # a choice among parts of tokens' logits is no token
        return own.values.unique().numel() == own.values.numel()
    if call_of(node).name != "einsum":
        return True
    found, rank = matmuls.matmul(call_of(node), tensor_of), own.values.dim()
    return bool(found and found.labels[found.operands.index(parent)][:rank] == found.result[:rank])


def _compact(values: Tensor) -> Tensor:
    while values.dim() and values.numel() and bool((values == values[..., :1]).all()):
        values = values[..., 0]
    return values.clone()


class TokenLayout(NamedTuple):
    """What one run shows.

    Attributes:
        routers: By weight: the orders that fit, and the index of the first call of each turn.
        entries: By path, for each module that a router runs in.
        unsure: Whether a larger batch would tell some of the orders apart.
    """

    routers: dict[str, tuple[tuple[str, ...], list[int]]]
    entries: dict[str, TokenInput]
    unsure: bool = False


def _turns(order: str, seen: list[Tensor], batch: int, tokens: int) -> list[int] | None:
    """Return the calls at which the router begins on the tokens anew, if all fit `order`."""
    offset, firsts = 0, []
    for i, rows in enumerate(seen):
        firsts += [i] * (offset % (batch * tokens) == 0)
        first = offset % (batch * tokens)
        want = orders.numbers(order, batch, tokens, first, len(rows), rows.device)
        if want is None or not torch.equal(want, rows.long()):
            return None
        offset += len(rows)
    whole = len(firsts) == len(seen)
    return firsts if offset % (batch * tokens) == 0 and whole == (order in orders.WHOLE) else None


def _layout(recorder: Recorder, context: Context) -> TokenLayout:
    gemms = defaultdict(list)
    for found in context.found:
        if found.site.role == "router" and found.parts is not None:
            gemms[found.site.weight].append((found.gemm, found.parts.x))
    if not gemms or not recorder.tokens:
        return TokenLayout({}, {})
    source = tensor_of(recorder.tokens[0])
    lead = orders.token_axes(source)
    batch, tokens = orders.sizes(lead, 0)
    if not batch * tokens:
        return TokenLayout({}, {})
    follower = _Follower(recorder.tokens, torch.arange(batch * tokens).int().view(lead))
    sequences = _Follower(recorder.tokens, torch.arange(batch).int())
    routers: dict[str, tuple[tuple[str, ...], list[int]]] = {}
    entries, unsure = {}, False
    for weight, own in gemms.items():
        if (seen := _rows(follower, own)) is not None:
            fitting = {order: _turns(order, seen, batch, tokens) for order in ORDERS}
            fits = tuple(order for order, firsts in fitting.items() if firsts)
            if BATCH_FIRST in fits and all(follower.at(x).in_order for _, x in own):
                fits = (BATCH_FIRST,)
            unsure |= len(fits) > 1
            routers |= {weight: (fits, fitting[fits[0]] or [])} if fits else {}
        elif source.is_floating_point() and len(lead) > 1:  # an image, say, that is cut in patches
            seen = _rows(sequences, own) or [torch.ones(1)]
            each = torch.arange(batch)
            if all(torch.equal(r, each.repeat_interleave(len(r) // batch)) for r in seen):
                routers[weight] = (BY_SEQUENCE,), list(range(len(own)))
    for path in {p for own in gemms.values() for gemm, _ in own for p in gemm.meta["modules"]}:
        entries[path] = _entry(recorder, path, follower, tokens)
    return TokenLayout(routers, entries, unsure)


def _rows(follower: _Follower, gemms: list[tuple[Node, Node]]) -> list[Tensor] | None:
    found = [(follower.at(x), tensor_of(x).shape[:-1]) for _, x in gemms]
    if any(own is None or own.values.dim() > len(shape) for own, shape in found):
        return None
    return [own.spread(shape).flatten() for own, shape in found]


def _entry(recorder: Recorder, path: str, follower: _Follower, tokens: int) -> TokenInput:
    node, module = recorder.received.get(path), recorder.model.get_submodule(path)
    if node in recorder.tokens:
        taken = inspect.signature(module.forward).parameters
        passes_on = any(each.kind is each.VAR_KEYWORD for each in taken.values())
        inner = module.modules() if passes_on else [module]
        cached = any(set(CACHES) & set(inspect.signature(m.forward).parameters) for m in inner)
        return TokenInput(0, tuple(taken) if cached else None)
    own, lead = (follower.at(node), orders.token_axes(tensor_of(node))) if node else (None, ())
    if own is None or len(lead) != 2 or own.values.dim() > 2:
        return TokenInput(0 if len(lead) == 1 else orders.UNKNOWN)
    grid = own.spread(lead)
    steps = [int(line[1] - line[0]) if len(line) > 1 else None for line in (grid[:, 0], grid[0])]
    axes = [a for a in (0, 1) if steps[a] in (tokens, None) and steps[1 - a] in (1, None)]
    return TokenInput(axes[0] if len(axes) == 1 or (axes and own.in_order) else orders.UNKNOWN)


def layout_of(recorder: Recorder, context: Context) -> TokenLayout:
    """Read a run. Where one sequence is too few to tell, the model is run on two."""
    with dispatcher.real_tensors(), torch.device("cpu"):
        layout = _layout(recorder, context)
    if not layout.unsure or len(tensor_of(recorder.tokens[0])) != 1:
        return layout

    def twice(value: Any) -> Any:
        is_a_batch = isinstance(value, Tensor) and value.shape[:1] == (1,)
        return torch.cat([value] * 2) if is_a_batch else value

    with contextlib.suppress(Exception):  # the model may take only one; a larger batch then raises
        model: nn.Module = recorder.model
        doubled = dispatcher.tree_map(twice, recorder.given)
        again = recording.record(model, doubled, context.policy)[0]
        return layout_of(again, recording.analysed(model, again, context.policy))
    return layout

"""Where a head feeds only a loss or its labels' log-probs, never store its logits.

Before:                                  After:
    logits = op(x, w, spec)                  label_loss(x.reshape(-1, K), w, None, labels, ...)
    cross_entropy(logits.view(-1, V), labels)

Log-probs are `log_softmax` and then a gather, or `logits.gather(labels) - logits.logsumexp(-1)`.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxprecision.aliases import Args, Function
from fxprecision.ir import dtypes
from fxprecision.ir.steps import Steps
from fxprecision.kernels import losses
from fxprecision.ops import label_ops, sharded
from fxprecision.passes.context import Context, Found
from fxprecision.passes.fuse_epilogues import FUSED
from fxprecision.passes.graph import logsumexp_matching, nodes, step_matching
from fxprecision.passes.graph.nodes import call_of, tensor_of, width
from fxprecision.policy.model import body_rules
from fxprecision.semantics import calls

_ENDS = ("cross_entropy", "log_softmax", "logsumexp")


class _Kept(Exception):
    """The logits must be stored. The message is the reason, for the report."""


def fuse_log_probs(context: Context) -> None:
    for found in context.lowered("lm_head"):
        light = calls.VIEWS | calls.CASTS | calls.STEPS
        after = nodes.downstream(found.gemm, lambda node, kinds=light: call_of(node).name in kinds)  # type: ignore[misc]
        if any(call_of(node).name in _ENDS for node in after):
            try:
                _fuse(found, bool(body_rules(context.policy)))
            except _Kept as reason:
                found.site.notes.append(f"the logits are kept: {reason}")


@dataclass
class _Way:
    """What lies between a head's op and the call that ends its logits."""

    steps: Steps
    passed: list[Node] = field(default_factory=list)
    views: list[Node] = field(default_factory=list)  # of the rows
    scaled: Node | None = None  # the step that reads a value for each token
    per_token: Node | None = None

    def follow(self, node: Node, takes_steps: bool) -> list[Node]:
        """Go on from `node` while one reader does what the fused op can do in passing.

        Returns the readers of the last node that was passed.
        """
        while True:
            self.passed.append(node)
            nodes.prune(list(node.users))
            readers = nodes.readers(node)
            if len(readers) != 1 or not self._takes(readers[0], node, takes_steps):
                return readers
            node = readers[0]

    def branch(self, readers: list[Node]) -> tuple["_Way", list[Node]]:
        """Return the way on through some of the last node's readers, and where that stops."""
        way = dataclasses.replace(self, passed=list(self.passed), views=list(self.views))
        if len(readers) == 1 and way._takes(readers[0], self.passed[-1], takes_steps=True):
            return way, way.follow(readers[0], takes_steps=True)
        return dataclasses.replace(way, steps=self.steps), readers

    def outcome(self) -> Args:
        """Return a key that is equal for ways which lead to the same logits, in one order."""
        cuts = [
            (str(tensor_of(view.args[0]).shape), view.target, view.args[1:], view.kwargs)
            for view in self.views
            if not logsumexp_matching.keeps_order(view)
        ]
        scaled = self.scaled and (self.per_token, str(tensor_of(self.scaled).shape))
        return self.steps, cuts, scaled, self.scaled and sum(v < self.scaled for v in self.views)

    def _takes(self, node: Node, source: Node, takes_steps: bool) -> bool:
        link = step_matching.link_of(node)
        if link and link.is_view:
            self.views.append(node)
            return True
        if link and link.bias is None:
            steps = step_matching.simplified(link.steps, torch.float32)
            plain = all(step.op in FUSED and step.op != "cast" for step in steps)
            self.steps += steps if takes_steps and plain else ()
            return not steps or (takes_steps and plain)
        if takes_steps and not self.scaled and (found := step_matching.token_step(node, source)):
            if tensor_of(found[1]).requires_grad or sharded.is_sharded(tensor_of(node)):
                raise _Kept("their value for each token is learnt, or is a DTensor")
            self.steps, self.scaled, self.per_token = (*self.steps, found[0]), node, found[1]
            return True
        whole = tensor_of(node) is not None and tensor_of(node).shape == tensor_of(source).shape
        return call_of(node).name in calls.PLACEMENTS and whole

    def viewed(self, value: Any, since: Node, before: Node) -> Node:
        """Give the rows of `value` the views that the logits got between two nodes."""
        last = width(value)
        for view in (view for view in self.views if since < view < before):
            like = tensor_of(value)
            if not sharded.is_sharded(like):  # a DTensor cannot be made with symbolic sizes
                like = like.new_empty((*tensor_of(view).shape[:-1], last))
            value = nodes.repeat_view(view, value, before, like, last=last)
        return value


class _End(NamedTuple):
    """The call that the fused op replaces, and the way there."""

    way: _Way
    node: Node
    loss: str | None  # the name that it must have to be a loss
    difference: logsumexp_matching.Difference | None = None


def _unexpected(readers: list[Node]) -> _Kept:
    names = ["the caller" if n.op == "output" else call_of(n).name for n in readers]
    return _Kept(f"they are read by {' and '.join(dict.fromkeys(names))}")


def _end_of(op: Node, steps: Steps) -> _End:
    way = _Way(steps)
    readers = way.follow(op, takes_steps=True)
    if written_out := logsumexp_matching.as_log_softmax(way.passed[-1], readers):
        way.passed.append(written_out[0])
        normalised = written_out[1]
    elif len(readers) != 1:
        return _gather_less_logsumexp(way, readers)
    elif (call := call_of(normalised := readers[0])).name != "log_softmax":
        return _End(way, readers[0], "cross_entropy")
    elif not calls.along_last(call, tensor_of(normalised).dim()):
        raise _Kept("log_softmax is not over the vocabulary in float32")
    if tensor_of(normalised).dtype != torch.float32:
        raise _Kept("log_softmax is not over the vocabulary in float32")
    if len(readers := way.follow(normalised, takes_steps=False)) != 1:
        raise _unexpected(readers)
    return _End(way, readers[0], "nll_loss")


def _gather_less_logsumexp(way: _Way, readers: list[Node]) -> _End:
    """One of `readers` must lead to a gather, and the rest to a logsumexp of the same logits."""
    for reader in readers:
        picking, ends = way.branch([reader])
        if len(ends) == 1 and call_of(ends[0]).name in calls.GATHERS:
            break
    else:
        raise _unexpected(readers)
    summing, sums = way.branch([other for other in readers if other is not reader])
    if not (len(sums) == 1 and logsumexp_matching.is_logsumexp(sums[0])):
        sums = logsumexp_matching.sequence_by_sequence(summing.passed[-1], sums)
    if not sums:
        raise _unexpected(readers)
    own = [*picking.passed[len(way.passed) :], *summing.passed[len(way.passed) :]]
    if picking.outcome() != summing.outcome() or any(call_of(node).in_place for node in own):
        raise _Kept("gather and logsumexp may read different logits")
    if (difference := logsumexp_matching.difference(ends[0], sums[-1])) is None:
        raise _Kept("gather and logsumexp are used for more than each token's difference")
    picking.passed = [*way.passed, *own, *sums[:-1], *difference.passed]
    return _End(picking, ends[0], None, difference)


def _drop_logsumexp(difference: logsumexp_matching.Difference, gathered: Node) -> None:
    """`gathered` now holds log-probs, so there is nothing left to subtract."""
    node = difference.node
    if difference.negated:
        gathered = nodes.insert(node, torch.neg, (gathered,), tensor_of(node))
    node.replace_all_uses_with(gathered)
    node.graph.erase_node(node)


def _fuse(found: Found, same_bits: bool) -> None:
    """With `same_bits`, the result must be that of eager code, as under a rule for the body."""
    op, spec = found.gemm, nodes.spec_of(found.gemm)
    chain = [dtypes.BY_NAME[spec.out_dtype]]
    if reason := label_ops.unsupported_reason(chain):
        raise _Kept(reason)
    way, end, loss, difference = _end_of(op, spec.steps)
    if same_bits:
        by_hand = difference or any(call_of(node).name == "sub" for node in way.passed)
        if by_hand or not spec.whole_rows:
            raise _Kept("a fused loss would not have the bits of eager code")
    call = call_of(end)
    target: Function
    if call.name == loss:
        target, arguments = label_ops.label_loss, _loss_arguments(end, chain)
    elif call.name in calls.GATHERS and loss != "cross_entropy":
        target, arguments = label_ops.gathered_log_probs, _gather_arguments(end)
    else:
        raise _Kept(f"{call.name} reads them")
    added, spec = way.steps[len(spec.steps) :], spec.replace(steps=way.steps)
    if reason := losses.unsupported_reason(spec):
        raise _Kept(reason)
    x, weight, bias = op.args[:3]
    if nodes.is_mutated([x, weight, bias, way.per_token], op, end):
        raise _Kept("the head's operands change before the loss")
    each = None
    if way.scaled is not None:
        rows = tensor_of(way.scaled)[..., :1]
        like = way.viewed(x, op, way.scaled)
        each = nodes.insert(end, label_ops.for_each_row, (way.per_token, like), rows)
        each = way.viewed(each, way.scaled, end)
    operands = [way.viewed(x, op, end), weight, bias]
    if not tensor_of(end).requires_grad:  # the logits may come from a block without gradients
        operands = [nodes.detached(operand, end) for operand in operands]
    rest = (*arguments, sharded.is_sharded(tensor_of(end)), each, spec.encode())
    found.gemm = nodes.insert(end, target, (*operands, *rest), tensor_of(end))
    end.replace_all_uses_with(found.gemm)
    if difference is not None:
        direct = difference.gathered is end
        _drop_logsumexp(difference, found.gemm if direct else difference.gathered)
    _detach_sizes(way.passed)
    nodes.prune([end, way.passed[-1]], replaced=[end, *way.passed])
    found.site.fused += map(str, added)
    found.site.fused += ["log_softmax" if difference is None else "logsumexp"]
    found.site.fused += ["gather" if call.name in calls.GATHERS else "loss"]
    found.site.after["logits"] = dtypes.name(torch.float32)


def _detach_sizes(passed: list[Node]) -> None:
    """Let questions about the logits' shape be asked of a tensor that holds nothing."""
    op = passed[0]
    if any(len(nodes.readers(node)) != len(node.users) for node in passed):
        args = (op.args[0], width(op))
        op.replace_all_uses_with(nodes.insert(op, label_ops.hollow_logits, args, tensor_of(op)))
        op.graph.erase_node(op)
        del passed[0]


def _loss_arguments(node: Node, chain: list[torch.dtype]) -> Args:
    call = call_of(node)
    labels = calls.argument(call, 1, "target")
    soft = nodes.is_float(labels) or calls.argument(call, 7, "label_smoothing", 0.0) != 0
    weighs = calls.argument(call, 2, "weight") is not None
    if reason := label_ops.unsupported_reason(chain, weighs, soft):
        raise _Kept(reason)
    if any(calls.argument(call, *old) is not None for old in ((3, "size_average"), (5, "reduce"))):
        raise _Kept("the loss has a deprecated argument")
    if tensor_of(calls.argument(call, 0, "input")).dim() != 2:
        raise _Kept("the loss does not take the logits as [tokens, vocabulary]")
    ignored = calls.argument(call, 4, "ignore_index", -100)
    return labels, ignored, calls.argument(call, 6, "reduction", "mean")


def _gather_arguments(node: Node) -> Args:
    call = call_of(node)
    index = calls.argument(call, 2, "index") if call.name == "gather" else call.args[1]
    rows = tensor_of(call.args[0])
    if width(index) != 1 or not calls.along_last(call, rows.dim()):
        raise _Kept("more than one log-prob is read for each token")
    if tensor_of(index).shape[:-1] != rows.shape[:-1]:
        raise _Kept("the labels cover only some of the tokens")
    return (index,)

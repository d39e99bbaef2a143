"""Draw the pointwise steps that follow a site's GEMM into its op, in the graph's order.

Before:                                  After:
    a = op(x, w, spec)                       op(x, w, spec with steps=[div 30, tanh, mul 30])
    torch.tanh(a / 30) * 30
"""

import operator

from torch.fx import Node

from fxprecision.ir import dtypes
from fxprecision.ir.steps import BIAS
from fxprecision.ops import sharded
from fxprecision.passes.context import Context, Found
from fxprecision.passes.graph import nodes, step_matching
from fxprecision.passes.graph.nodes import tensor_of

# Others belong to routing, which has the derivatives of its own steps.
FUSED = ("bias", "cast", "add", "mul", "div", "tanh", "sigmoid")


def fuse_epilogues(context: Context) -> None:
    for found in context.lowered():
        nodes.prune(nodes.downstream(found.gemm, lambda node, f=found: node in f.region))  # type: ignore[misc]
        while _absorb(found):
            pass
        op = found.gemm
        spec = nodes.spec_of(op)
        steps = tuple(step for step in spec.steps if step != BIAS or op.args[2] is not None)
        steps = step_matching.simplified(steps, dtypes.BY_NAME[spec.accumulate])
        nodes.set_spec(op, spec.replace(steps=steps))
        found.site.fused += [str(step) for step in steps]


def _absorb(found: Found) -> bool:
    """Absorb the next step, looking past views: it is the only reader of the op's values."""
    op = last = found.gemm
    views: list[Node] = []
    while True:
        readers = nodes.readers(last)
        if len(readers) == 1 and _absorb_slice(found, readers[0], views):
            return True
        link = step_matching.link_of(readers[0]) if len(readers) == 1 else None
        if link is None or link.source is not last:
            return False
        last = readers[0]
        if not link.is_view:
            break
        views.append(last)
    if any(step.op not in FUSED for step in link.steps):
        return False
    spec = nodes.spec_of(op)
    steps = spec.steps
    if link.bias is not None:
        taken = op.args[2] is not None or sharded.is_sharded(tensor_of(op))
        if taken or nodes.is_mutated([link.bias], op, last):
            return False
        op.update_arg(2, step_matching.as_vector(link.bias, op))
        steps = tuple(step for step in steps if step != BIAS)
    dtype = tensor_of(last).dtype
    nodes.set_spec(op, spec.replace(steps=(*steps, *link.steps), out_dtype=dtypes.name(dtype)))
    for node in (op, *views):
        node.meta["example_value"] = nodes.retyped(tensor_of(node), dtype)
    if not views:
        op.meta["example_value"] = tensor_of(last)
    last.replace_all_uses_with(link.source)
    nodes.prune([last], replaced=[last])
    return True


def _absorb_slice(found: Found, node: Node, views: list[Node]) -> bool:
    """Where a head's padding is cut off at once, multiply only the rows of the weight that stay."""
    op, (columns, index) = found.gemm, step_matching.column_slice(node)
    if columns is None or found.site.role != "lm_head" or sharded.is_sharded(tensor_of(op)):
        return False
    if any(len(each.users) > 1 for each in (op, *views)):  # something asks for the old shape
        return False
    for position in (1, 2):
        if (operand := op.args[position]) is not None:
            part = tensor_of(operand)[columns]
            op.update_arg(position, nodes.insert(op, operator.getitem, (operand, columns), part))
    value, kept = op, nodes.width(node)
    op.meta["example_value"] = tensor_of(op)[..., columns].clone()
    for view in views:
        part = tensor_of(view)[..., columns].clone()
        value = nodes.repeat_view(view, value, node, part, last=kept)
    if index is not None:
        value = nodes.insert(node, operator.getitem, (value, index), tensor_of(node))
    node.replace_all_uses_with(value)
    nodes.prune([node])
    found.site.fused.append(f"{kept} of {found.site.shape[0]} columns")
    return True

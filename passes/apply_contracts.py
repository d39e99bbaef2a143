"""Give a downstream op the dtypes that its contract states.

Before:                                  After:
    mylib.fused_moe(logits, bias)            mylib.fused_moe(logits, cast(bias, bfloat16))
"""

from fxprecision.errors import PolicyError
from fxprecision.ir import dtypes
from fxprecision.ops.cast import cast
from fxprecision.passes.context import Context
from fxprecision.passes.graph import nodes
from fxprecision.semantics import contracts


def apply_contracts(context: Context) -> None:
    op_contracts = contracts.by_op(context.policy)
    for node in [node for graph in context.graphs for node in graph.nodes] if op_contracts else ():
        call = nodes.call_of(node)
        if call.name not in op_contracts:
            continue
        try:
            mismatches = contracts.mismatches(op_contracts[call.name], call, nodes.tensor_of)
        except PolicyError as error:
            line = nodes.source_line(node)
            raise PolicyError(f"{error} (called at {line})" if line else str(error)) from None
        for argument, value, held, wanted in mismatches:
            exact = dtypes.holds(wanted, nodes.operand(value, node).holder())
            fake = nodes.retyped(nodes.tensor_of(value), wanted)
            converted = nodes.insert(node, "to" if exact else cast, (value, wanted), fake)
            call = contracts.replaced(op_contracts[call.name], call, argument, converted)
            change = f"{argument!r} from {dtypes.name(held)} to {dtypes.name(wanted)}"
            loss = "" if exact else ", which loses bits"
            note = f"the contract of {call.name} casts {change}{loss}"
            if note not in context.notes:
                context.notes.append(note)
                context.warnings += [] if exact else [note]
        node.args, node.kwargs = call.args, call.kwargs

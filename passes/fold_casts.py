"""Move the casts on a site's operands into its op, and drop those that change no value.

Before:                                  After:
    a = x.float()                            op(x, w, spec with w_casts=[bfloat16])
    b = w.to(bfloat16).float()
    op(a, b, spec)

A widening costs the kernel nothing. A rounding stays, inside the op, where no compiler skips it.
"""

from fxprecision.ir import dtypes
from fxprecision.passes.context import Context, Found
from fxprecision.passes.graph import nodes
from fxprecision.passes.graph.nodes import Operand, tensor_of


def fold_casts(context: Context) -> None:
    for found in context.lowered():
        spec = nodes.spec_of(found.gemm)
        x_casts = _fold_operand(found, 0, "input", spec.x_casts)
        w_casts = _fold_operand(found, 1, "weight", spec.w_casts)
        nodes.set_spec(found.gemm, spec.replace(x_casts=x_casts, w_casts=w_casts))
        bias = found.gemm.args[2]
        if bias is not None:
            source = nodes.operand(bias, found.gemm)  # type: ignore[arg-type]
            if source.holder() == tensor_of(source.base).dtype:
                _fold_operand(found, 2, "bias", ())


def _from_first_rounding(source: Operand) -> Operand:
    """Start after the input's first rounding, such as the cast that ends a norm.

    Its producer then writes the narrow dtype, and a stored value cannot skip its rounding.
    """
    stored = tensor_of(source.base).dtype
    for i, node in enumerate(source.path):
        if not dtypes.holds(tensor_of(node).dtype, stored):
            return Operand(node, source.path[i + 1 :])
    return source


def _fold_operand(found: Found, index: int, part: str, policy: tuple[str, ...]) -> tuple[str, ...]:
    """Hand the op the stored operand, and return the roundings that are left to it."""
    op = found.gemm
    old = op.args[index]
    source = nodes.operand(old, op)  # type: ignore[arg-type]
    if part == "input":
        source = _from_first_rounding(source)
    held = stored = tensor_of(source.base).dtype
    for dtype in source.casts():
        if dtypes.holds(dtype, held):
            found.site.casts_removed.append(f"{part} to {dtypes.name(dtype)}")
        else:
            held = dtype
    kept = dtypes.roundings(stored, [*source.casts(), *(dtypes.BY_NAME[name] for name in policy)])
    op.update_arg(index, nodes.without_casts(source, op))
    nodes.prune([old])  # type: ignore[list-item]
    found.site.after[part] = dtypes.name([stored, *kept][-1])
    return tuple(map(dtypes.name, kept))

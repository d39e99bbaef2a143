"""The body's ops. The eager override, the graph pass and `watch` all read this one table.

A row's lowerings are written against the kernels of `kernels.body.reference`. So each is its fast
kernel when it is given C++ or Triton, and its reference when it is given float64.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxprecision._torch import dispatcher
from fxprecision._torch.dispatcher import OpOverload
from fxprecision.aliases import Args, Function, Kwargs
from fxprecision.body import elementwise, matmuls, reductions, safe_ops
from fxprecision.body.safe_ops import Safe
from fxprecision.ir import dtypes
from fxprecision.report.sites import RANDOM
from fxprecision.semantics import calls


class Row(NamedTuple):
    """Some ATen ops, and how they get the same bits in any batch.

    Attributes:
        name: What reports call them.
        lowerings: For each op's name, a function of a `Job` and the op's own arguments.
        unsupported_reason: Takes that name and those arguments. Returns None if the call qualifies,
            a `Safe` if torch's own kernel will do, and else why nothing will.
    """

    name: str
    lowerings: Mapping[str, Function]
    unsupported_reason: Callable[..., Safe | str | None] = lambda name, *args, **kwargs: None


def _all(names: str, lowering: Function) -> dict[str, Function]:
    return dict.fromkeys(names.split(), lowering)


_MATMULS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot")
_SCATTERS = "scatter scatter_add scatter_reduce index_put _unsafe_index_put"
ATTENTION = Row("attention", {"scaled_dot_product_attention": matmuls.attention})
ELEMENTWISE = Row(
    "elementwise",
    dict.fromkeys(elementwise.NAMES, elementwise.lower),
    elementwise.unsupported_reason,
)
ROWS = (
    Row("matmul", {name: getattr(matmuls, name) for name in _MATMULS}),
    Row("grouped GEMM", {"_grouped_mm": matmuls.grouped_mm}, matmuls.why_not_grouped),
    # What transformers calls in its place when it compiles experts that are not in bf16.
    Row("grouped GEMM", {"transformers::grouped_mm_fallback": matmuls.grouped_mm}),
    Row("convolution", {"convolution": matmuls.convolution}, matmuls.why_not_convolution),
    ATTENTION,
    Row("sum", {"sum": reductions.sum_, "mean": reductions.mean}),
    Row("sum", {"logsumexp": reductions.logsumexp}),
    Row("sum", {"cumsum": reductions.cumsum}, reductions.why_not_scan),
    Row("sum", _all("var std var_mean std_mean", reductions.variance)),
    Row(
        "sum",
        {"linalg_vector_norm": reductions.vector_norm},
        reductions.why_not_vector_norm,
    ),
    Row("norm", {"native_layer_norm": reductions.layer_norm}),
    Row("norm", {"_fused_rms_norm": reductions.rms_norm}),
    Row("softmax", {"_softmax": reductions.softmax, "_safe_softmax": reductions.safe_softmax}),
    Row(
        "softmax",
        {"_log_softmax": reductions.log_softmax},
        reductions.why_not_log_softmax,
    ),
    Row("top-k", {"topk": reductions.top_k}, reductions.why_not_top_k),
    Row("top-k", {"sort": reductions.sort}, reductions.why_not_sort),
    Row("sum by index", {"index_add": reductions.index_add}),
    Row(
        "sum by index",
        _all(_SCATTERS, reductions.scatter),
        reductions.why_not_scatter,
    ),
    ELEMENTWISE,
)
_BY_NAME = {name: row for row in ROWS for name in row.lowerings}
_WHOLE_NUMBERS = calls.words("add sub rsub mul pow _to_copy remainder fmod floor_divide")

Verdict = Row | Safe | str  # our kernel runs it, or torch's does, or this is why neither will do


class OpInfo(NamedTuple):
    """What can be said of an op before its arguments are known."""

    name: str  # without `aten::`, and without the `_` of an op that works in place
    verdict: Verdict | None  # None for an ATen op that is not known
    in_place: bool = False


@functools.cache
def info_of(op: OpOverload) -> OpInfo:
    namespace, _, full = (dispatcher.op_name(op) or f"higher_order::{op.name()}").partition("::")
    name = full.removesuffix("_")
    if namespace != "aten":
        own = f"{namespace}::{name}"
        return OpInfo(own, _BY_NAME.get(own) or safe_ops.judge_foreign(namespace, name))
    if op.is_view or name in safe_ops.MOVES:
        return OpInfo(name, Safe.MOVES)
    if "out" in op.__name__.partition(".")[2]:
        return OpInfo(name, None)
    known = Safe.ROUNDS if name in safe_ops.ROUNDS else _BY_NAME.get(name)
    return OpInfo(name, known, name != full)


def _dtypes_in(args: Sequence[object], kwargs: Kwargs) -> set[torch.dtype]:
    found: set[torch.dtype] = set()
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor | torch.dtype):
            found.add(value.dtype if isinstance(value, Tensor) else value)
        elif isinstance(value, float | torch.SymFloat):
            found.add(torch.float32)
        elif isinstance(value, list | tuple):
            found |= _dtypes_in(value, {})
    return found


def judge(op: OpOverload, args: Args, kwargs: Kwargs) -> Verdict:
    """Say how one call of an op gets the same bits in any batch, or why it cannot."""
    name, verdict, _ = info_of(op)
    if verdict is Safe.MOVES or isinstance(verdict, str):
        return verdict
    held = _dtypes_in(args, kwargs)
    floats = {dtype for dtype in held if dtype.is_floating_point or dtype.is_complex}
    if verdict is None:
        return _judge_unknown(op, name, args, bool(floats))
    if not floats and name in _WHOLE_NUMBERS:
        return Safe.MOVES
    if isinstance(verdict, Safe):
        return verdict
    if (unsupported_reason := verdict.unsupported_reason(name, *args, **kwargs)) is not None:
        return unsupported_reason
    if any(isinstance(v, Tensor) and (v.is_nested or v.layout != torch.strided) for v in args):
        return "no kernel takes a sparse or nested tensor"
    if verdict.name == "top-k" or verdict is ELEMENTWISE:
        return Safe.ROUNDS if verdict is ELEMENTWISE and torch.float64 in held else verdict
    if not args[0].dtype.is_floating_point and not args[0].is_complex():
        return Safe.MOVES
    if torch.float64 in held:  # a sum in float64 is the reference, if the model rounds it later
        return Safe.ROUNDS if verdict.name.startswith("sum") else "float64 has no wider kernel"
    if name in ("sum", "mean") and held != floats:
        return Safe.ROUNDS  # it casts its terms to integers first
    return verdict if floats <= set(dtypes.FLOATS) else f"no kernel takes {args[0].dtype}"


def _judge_unknown(op: OpOverload, name: str, args: Args, on_floats: bool) -> Verdict:
    if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name:
        return RANDOM
    if name == "cumprod" and not on_floats and args[1] in (-1, args[0].dim() - 1):
        return Safe.MOVES
    if name in safe_ops.REASONS:
        return safe_ops.REASONS[name]
    return "it is not among the ops that are known to be invariant" if on_floats else Safe.MOVES

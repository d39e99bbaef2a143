"""Running one ATen op under the table, directly or as the op `fxprecision::body`.

A compiler cannot see into that op, so it can neither fuse away a rounding nor pick another order
of summation. `watch` and other dispatch modes see it too, in place of the kernels' own steps.
"""

import functools
import json
import pkgutil
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxprecision import __version__
from fxprecision._torch import dispatcher, dynamo_hints, patches
from fxprecision._torch.dispatcher import OpOverload
from fxprecision.aliases import Args, Kwargs
from fxprecision.body import matmuls, reductions, table
from fxprecision.body.lowering import Job, Malformed, require
from fxprecision.body.table import Row
from fxprecision.kernels.body import choice
from fxprecision.ops.library import BODY

AS_IS = ""  # in place of a kernel: torch's own


@functools.cache
def functional(op: OpOverload) -> OpOverload:
    """Return the form of an op that does not work in place. Its overload may have another name."""
    packet = getattr(torch.ops.aten, table.info_of(op).name)
    forms = (getattr(packet, overload) for overload in packet.overloads())
    wanted = dispatcher.argument_types(op)
    return next(form for form in forms if dispatcher.argument_types(form) == wanted)


def compute(
    row: Row, op: OpOverload, kernel: str, ordered: bool, args: Args, kwargs: Kwargs
) -> Tensor | Sequence[Tensor]:
    """Run a call that qualifies for `row`, on real tensors."""
    device = None
    for value in args:
        if isinstance(value, Tensor):
            if not value.numel() or value.is_meta:
                return op(*args, **kwargs)
            device = device or value.device
    name, _, in_place = table.info_of(op)
    own = functional(op) if in_place and name != "index_add" else op
    job = Job(own, choice.kernels_for(kernel, device), ordered)  # type: ignore[arg-type]
    try:
        result = row.lowerings[name](job, *args, **kwargs)
        require(not in_place or torch.can_cast(result.dtype, args[0].dtype))
    except Malformed:
        op(*args, **{key: value for key, value in kwargs.items() if key != "with_stats"})
        raise RuntimeError(f"fxprecision's body has no kernel for these operands of {op}") from None
    return args[0].copy_(result) if in_place and result is not args[0] else result


def call(
    op: OpOverload, kernel: str, ordered: bool, args: Args, kwargs: Kwargs
) -> Tensor | Sequence[Tensor]:
    """Run `op` as `fxprecision::body`."""
    in_place = table.info_of(op).in_place
    results = BODY(*encode(f"{functional(op) if in_place else op}", kernel, ordered, args, kwargs))
    if in_place:
        return args[0].copy_(results[0])
    return results[0] if len(results) == 1 else tuple(results)


def encode(
    name: str, kernel: str, ordered: bool, args: Args, kwargs: Kwargs
) -> tuple[str, list[Tensor], list[torch.SymInt]]:
    """Return a call as an op's arguments. The text holds all but its tensors and symbolic sizes."""
    tensors: list[Tensor] = []
    sizes: list[torch.SymInt] = []

    def held(value: object) -> Any:
        if isinstance(value, Tensor | torch.SymInt):
            kind, values = ("tensor", tensors) if isinstance(value, Tensor) else ("size", sizes)
            values.append(value)  # type: ignore[arg-type]
            return {kind: len(values) - 1}
        if isinstance(value, torch.SymFloat | torch.SymBool):
            return dynamo_hints.specialised(value)
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        return {"device" if isinstance(value, torch.device) else "torch": str(value)}

    text = json.dumps([name, kernel, ordered, args, kwargs, __version__], default=held)
    return text, tensors, sizes


@functools.lru_cache(maxsize=4096)
def _parsed(text: str) -> Args:
    """A name is an op's, or else `module:function`."""
    name, *rest = json.loads(text)
    return pkgutil.resolve_name(name if ":" in name else f"torch:ops.{name}"), *rest[:-1]


def decode(
    text: str, tensors: list[Tensor], sizes: list[int]
) -> tuple[OpOverload, str, bool, Args, Kwargs]:
    """Undo `encode`. The first value is the op or the function that was named."""

    def filled(value: object) -> Any:
        if isinstance(value, list):
            return [filled(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((kind, own),) = value.items()
        if kind in ("tensor", "size"):
            return (tensors if kind == "tensor" else sizes)[own]
        if kind == "torch":
            return getattr(torch, own.removeprefix("torch."))
        return torch.device(own) if kind == "device" else complex(*own)

    op, kernel, ordered, args, kwargs = _parsed(text)
    return op, kernel, ordered, filled(args), {key: filled(v) for key, v in kwargs.items()}


def _listed(result: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def run(*encoded: Any) -> list[Tensor]:
    op, kernel, ordered, args, kwargs = decode(*encoded)
    if kernel == AS_IS:
        return _listed(op(*args, **kwargs))
    row = table.info_of(op).verdict
    results = _listed(compute(row, op, kernel, ordered, args, kwargs))  # type: ignore[arg-type]
    if row is table.ATTENTION or op is torch.ops.aten.convolution.default:
        return results
    if row is not table.ELEMENTWISE:
        return [result.contiguous() for result in results]
    if all(t.is_contiguous() for t in encoded[1]):
        return results
    forms = [_like_an_operand(result, encoded[1]) for result in results]
    pairs = zip(results, forms, strict=True)
    return [own if own.stride() == form.stride() else form.copy_(own) for own, form in pairs]


def _directly(*encoded: Any) -> list[Tensor]:
    """Inductor's code skips the dispatcher, unless someone is watching the ops."""
    return BODY(*encoded) if dispatcher.is_intercepted() else run(*encoded)


patches.call_directly_from_inductor(BODY, _directly)


def _like_an_operand(result: Tensor, operands: list[Tensor]) -> Tensor:
    """torch's meta kernels and its real ones do not always agree on whose layout a result takes."""
    lead = next((t for t in operands if t.shape == result.shape), None)
    if lead is None or lead.is_contiguous():
        return result.new_empty(result.shape)
    return torch.empty_like(lead, dtype=result.dtype)


def fake(*encoded: Any) -> list[Tensor]:
    op, kernel, _, args, kwargs = decode(*encoded)
    row = table.info_of(op).verdict
    if row is table.ATTENTION:
        out = matmuls.empty_result(*args, **kwargs)
        return [out, matmuls.empty_stats(out)] if kwargs.get("with_stats") else [out]
    results = _listed(op(*args, **kwargs))
    if op is torch.ops.aten.convolution.default:
        layout = matmuls.convolution_format(*args[:2])
        return [torch.empty_like(results[0], memory_format=layout)]
    if op is torch.ops.aten.native_layer_norm.default:
        dtype = reductions.statistics_dtype(args[0], *args[2:4])
        results[1:] = [statistic.to(dtype) for statistic in results[1:]]
    if kernel == AS_IS:
        return [torch.empty_like(result) for result in results]
    return [_like_an_operand(r, encoded[1] if row is table.ELEMENTWISE else []) for r in results]

"""Running one ATen op under the table, directly or as the op `fxprecision::body`.

A compiler cannot see into that op, so it can neither fuse away a rounding nor pick another order
of summation. `watch` and other dispatch modes see it too, in place of the kernels' own steps.
"""

import functools
import json
import operator
from typing import Any

import torch
from torch import Tensor

from fxprecision import __version__, torch_private
from fxprecision.body import attention, table
from fxprecision.body.lowering import Job, Malformed
from fxprecision.body.table import Row
from fxprecision.kernels.body import choice
from fxprecision.kernels.gpu.selfcheck import Disagreement

AS_IS = ""  # in place of a kernel: torch's own


@functools.cache
def functional(op: Any) -> Any:
    """Return the form of an op that does not work in place. Its overload may have another name."""
    packet = getattr(torch.ops.aten, table.entry_of(op).name)
    forms = (getattr(packet, overload) for overload in packet.overloads())
    wanted = torch_private.argument_types(op)
    return next(form for form in forms if torch_private.argument_types(form) == wanted)


def compute(row: Row, op: Any, kernel: str, ordered: bool, args: Any, kwargs: Any) -> Any:
    """Run a call that qualifies for `row`, on real tensors."""
    device = None
    for value in args:
        if isinstance(value, Tensor):
            if not value.numel() or value.is_meta:
                return op(*args, **kwargs)
            device = device or value.device
    name, _, in_place = table.entry_of(op)
    own = functional(op) if in_place and name != "index_add" else op
    job = Job(own, choice.kernels_for(kernel, device), ordered)  # type: ignore[arg-type]
    try:
        result = row.lowerings[name](job, *args, **kwargs)
    except Malformed:
        op(*args, **kwargs)
        raise RuntimeError(f"fxprecision's body has no kernel for these operands of {op}") from None
    except Disagreement as error:
        choice.give_up(kernel, device, str(error))  # type: ignore[arg-type]
        return compute(row, op, kernel, ordered, args, kwargs)
    return args[0].copy_(result) if in_place and result is not args[0] else result


def call(op: Any, kernel: str, ordered: bool, args: Any, kwargs: Any) -> Any:
    """Run `op` as `fxprecision::body`. Its text holds all arguments but tensors and sizes."""
    tensors: list[Tensor] = []
    sizes: list[Any] = []

    def held(value: Any) -> Any:
        if isinstance(value, Tensor | torch.SymInt):
            kind, values = ("tensor", tensors) if isinstance(value, Tensor) else ("size", sizes)
            values.append(value)  # type: ignore[arg-type]
            return {kind: len(values) - 1}
        if isinstance(value, torch.SymFloat | torch.SymBool):
            return torch_private.specialised(value)
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        return {"device" if isinstance(value, torch.device) else "torch": str(value)}

    in_place = table.entry_of(op).in_place
    name = str(functional(op) if in_place else op)
    text = json.dumps([name, kernel, ordered, args, kwargs, __version__], default=held)
    results = _OP(text, tensors, sizes)
    if in_place:
        return args[0].copy_(results[0])
    return results[0] if len(results) == 1 else tuple(results)


@functools.lru_cache(maxsize=4096)
def _parsed(text: str) -> tuple[Any, ...]:
    name, *rest = json.loads(text)
    return operator.attrgetter(name)(torch.ops), *rest[:-1]


def decode(text: str, tensors: list[Tensor], sizes: list[int]) -> tuple[Any, str, bool, Any, Any]:
    """Return the arguments of the `call` that ran `fxprecision::body` with these."""

    def filled(value: Any) -> Any:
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


def _listed(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def _run(*encoded: Any) -> list[Tensor]:
    op, kernel, ordered, args, kwargs = decode(*encoded)
    if kernel == AS_IS:
        return _listed(op(*args, **kwargs))
    return _listed(compute(table.entry_of(op).verdict, op, kernel, ordered, args, kwargs))  # type: ignore[arg-type]


def _fake(*encoded: Any) -> list[Tensor]:
    op, kernel, _, args, kwargs = decode(*encoded)
    row = table.entry_of(op).verdict
    if row is table.ATTENTION:
        return [attention.empty_result(*args, **kwargs)]
    results = _listed(op(*args, **kwargs))
    keeps_layout = kernel == AS_IS or row is table.ELEMENTWISE
    return [torch.empty_like(r) if keeps_layout else r.new_empty(r.shape) for r in results]


# Autograd has already seen the ATen op, and runs its own backward formula.
_library = torch.library.Library("fxprecision", "FRAGMENT")
_library.define("body(str call, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
_library.impl("body", _run, "CompositeExplicitAutograd")
_library.impl("body", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("fxprecision::body", _fake, lib=_library)
_OP = torch.ops.fxprecision.body.default

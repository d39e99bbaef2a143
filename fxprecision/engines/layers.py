"""What the governed layers of all engines share: a subclass, and the op that a gate calls.

The op is opaque, so that a compiled graph fixes no choice of kernel, skips no rounding and hides no
call. It knows a gate by its rule and its weight, so identical layers give identical graphs.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxprecision.binding.runtime import forwards
from fxprecision.engines.engine_site import EngineSite
from fxprecision.ops.gemm import as_rows

OwnKernel = Callable[[Any, Tensor, Tensor | None], Callable[[], Tensor] | None]

_gates: dict[str, weakref.WeakSet[Any]] = {}  # by `EngineSite.kind`
_by_weight: weakref.WeakValueDictionary[tuple[str, int], Any] = weakref.WeakValueDictionary()


def is_quantised(layer: Any) -> bool:
    method = getattr(layer, "quant_method", None)
    plain = ("Unquantized", "PackWeight", "NoneType")
    return not any(kind.__name__.startswith(plain) for kind in type(method).__mro__)


def swap(layer: Any, overrides: type) -> None:
    """Give a layer the methods of `overrides`. Its `stock` is then its class as it was."""
    if not hasattr(layer, "stock"):
        layer.__class__ = _subclass(layer.__class__, overrides)


@functools.cache
def _subclass(base: type, overrides: type) -> type:
    methods = {name: value for name, value in vars(overrides).items() if callable(value)}
    return forwards.subclass(base, {**methods, "stock": base})


class Unpacked:
    """Overrides for a `quant_method`, which on a CPU may pack the weight in a layout of its own."""

    def process_weights_after_loading(self: Any, layer: Any) -> None:
        if not layer.weight.is_cpu:
            self.stock.process_weights_after_loading(self, layer)


def enrol(gate: Any, governed: EngineSite, own_kernel: OwnKernel | None = None) -> None:
    """Let `gate_logits` serve a gate. `own_kernel` offers the engine's way, where that will do."""
    gate.fxprecision, gate.fxprecision_kind = governed, governed.kind()
    gate.fxprecision_kernel = own_kernel
    _gates.setdefault(gate.fxprecision_kind, weakref.WeakSet()).add(gate)


def _gate_of(weight: Tensor, kind: str) -> Any:
    """Return the gate that holds this weight, or None if an offloader has passed a copy."""
    address = weight.data_ptr()
    gate = _by_weight.get((kind, address))
    if gate is None or gate.weight.data_ptr() != address:
        gate = next((each for each in _gates[kind] if each.weight.data_ptr() == address), None)
        _by_weight.update({} if gate is None else {(kind, address): gate})
    return gate


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    if (gate := _gate_of(weight, kind)) is None:
        governed, theirs = next(iter(_gates[kind])).fxprecision, None
    else:
        governed, offer = gate.fxprecision, gate.fxprecision_kernel
        theirs = offer and offer(gate, x, bias)
    logits = governed.finished(governed.run(x, weight, bias, theirs))
    if governed.unproved:
        governed.last = logits
    return logits


def _fake_logits(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    dtype = next(iter(_gates[kind])).fxprecision.chain[-1]
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype)


def _read(logits: Tensor, weight: Tensor, kind: str) -> Tensor:
    if (gate := _gate_of(weight, kind)) is not None:
        gate.fxprecision.prove_read(logits)
    return logits.clone()


_library = torch.library.Library("fxprecision", "FRAGMENT")
_library.define("engine_gate(Tensor x, Tensor weight, Tensor? bias, str kind) -> Tensor")
_library.impl("engine_gate", _logits, "CompositeExplicitAutograd")
torch.library.register_fake("fxprecision::engine_gate", _fake_logits, lib=_library)
_library.define("engine_read(Tensor logits, Tensor weight, str kind) -> Tensor")
_library.impl("engine_read", _read, "CompositeExplicitAutograd")
torch.library.register_fake(
    "fxprecision::engine_read", lambda logits, *_: torch.empty_like(logits), lib=_library
)


def gate_logits(gate: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    """Return [..., experts] for x of [..., hidden], under the gate's rule."""
    logits = torch.ops.fxprecision.engine_gate(as_rows(x), gate.weight, bias, gate.fxprecision_kind)
    return logits if x.dim() == 2 else logits.view(*x.shape[:-1], logits.shape[-1])


def as_read(gate: Any, logits: Tensor) -> Tensor:
    """Pass on the logits that experts are chosen by, and at first hold them to the rule."""
    if torch.compiler.is_compiling():
        return torch.ops.fxprecision.engine_read(logits, gate.weight, gate.fxprecision_kind)
    gate.fxprecision.prove_read(logits)
    return logits

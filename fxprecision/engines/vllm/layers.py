"""What a governed gate or head runs: vLLM's own kernel where that meets the rule, else ours.

Each keeps its class's name and gains one method, so subclasses and other plugins' layers are
served too. Top-k stays with vLLM, whose expert kernels, load balancing and capture live there.
"""

import copy
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxprecision.binding import forwards
from fxprecision.engines.governed import Governed
from fxprecision.errors import PolicyError
from fxprecision.ir import dtypes
from fxprecision.ops.gemm import as_rows

_gates: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_indices = itertools.count()  # in the order of building, so a cached graph finds the same gates


def is_quantised(layer: Any) -> bool:
    kinds = type(layer.quant_method).__mro__
    return not any(kind.__name__.startswith("Unquantized") for kind in kinds)


def _swap(layer: Any, overrides: type) -> None:
    if not hasattr(layer, "stock"):
        layer.__class__ = _subclass(layer.__class__, overrides)


@functools.cache
def _subclass(base: type, overrides: type) -> type:
    """A subclass with the methods of `overrides`, in which `stock` is the class as it was."""
    methods = {name: value for name, value in vars(overrides).items() if callable(value)}
    return forwards.subclass(base, {**methods, "stock": base})


def gate_kernel(gate: Any, x: Tensor, bias: Tensor | None) -> Callable[[], Tensor] | None:
    """Return vLLM's own way, if it gives true fp32 logits at every size and is not the slower."""
    governed, weight = gate.fxprecision, gate.weight
    if (
        bias is not None
        or x.dtype != torch.bfloat16
        or not governed.is_plain(x, weight, torch.float32)
    ):
        return None
    if weight.dtype == torch.bfloat16 and getattr(gate, "allow_cublas_router_gemm", False):
        # Tuning compares with cuBLAS, which vLLM replaces by a faster one for few tokens.
        special = getattr(gate, "allow_ll_bf16_gemm", False) and len(x) <= gate.LL_BF16_MAX_TOKENS
        if not special and governed.is_tuned_faster(x, weight):
            return None
    elif not getattr(gate, "allow_bf16x3_router_gemm", False):
        return None

    def theirs() -> Tensor:
        result = gate.stock.forward(gate, x)
        return result[0] if isinstance(result, tuple) else result

    return theirs


def _gate(x: Tensor, weight: Tensor, bias: Tensor | None, index: int) -> Tensor:
    gate = _gates[index]
    logits = gate.fxprecision.run(x, weight, bias, gate_kernel(gate, x, bias))
    return gate.fxprecision.finished(logits)


def _fake_gate(x: Tensor, weight: Tensor, bias: Tensor | None, index: int) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=_gates[index].fxprecision.chain[-1])


# Opaque, so that a compiled graph fixes no choice of kernel, skips no rounding and hides no call.
_library = torch.library.Library("fxprecision", "FRAGMENT")
_library.define("vllm_gate(Tensor x, Tensor weight, Tensor? bias, int index) -> Tensor")
_library.impl("vllm_gate", _gate, "CompositeExplicitAutograd")
torch.library.register_fake("fxprecision::vllm_gate", _fake_gate, lib=_library)


def _gate_logits(gate: Any, x: Tensor, bias: Tensor | None) -> Tensor:
    logits = torch.ops.fxprecision.vllm_gate(as_rows(x), gate.weight, bias, gate.fxprecision_index)
    return logits if x.dim() == 2 else logits.view(*x.shape[:-1], logits.shape[-1])


class _Gate:
    def forward(self: Any, x: Tensor) -> Any:
        logits = _gate_logits(self, x, None if self.skip_bias_add else self.bias)
        return (logits, self.bias if self.skip_bias_add else None) if self.return_bias else logits


class _GateMethod:
    """Overrides for a gate's `quant_method`, which a LoRA wrapper calls in place of `forward`."""

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _gate_logits(layer, x, bias)

    def process_weights_after_loading(self: Any, layer: Any) -> None:
        if not layer.weight.is_cpu:  # a CPU build would pack the weight, and leave this one empty
            self.stock.process_weights_after_loading(self, layer)


def govern_gate(gate: Any, governed: Governed) -> None:
    gate.fxprecision, gate.fxprecision_index = governed, next(_indices)
    _gates[gate.fxprecision_index] = gate
    if governed.chain[0] == torch.float32 and gate.out_dtype != torch.float32:
        gate.out_dtype = None
        gate.set_out_dtype(torch.float32)  # this opens vLLM's own fp32 kernels
    _swap(gate, _Gate)
    gate.quant_method = copy.copy(gate.quant_method)
    _swap(gate.quant_method, _GateMethod)


class _Head:
    """Overrides for `LogitsProcessor`. vLLM's scale and softcap follow, in the dtype returned."""

    def _apply_head(self: Any, lm_head: Any, hidden_states: Tensor, embedding_bias: Any) -> Tensor:
        governed, x = self.fxprecision, as_rows(hidden_states)
        if is_quantised(lm_head):  # a draft model may be given another head once it is built
            raise PolicyError(f"{governed.site.weight} has been replaced by a quantised head")
        weight, theirs = lm_head.weight, None
        if x.dtype == weight.dtype in dtypes.HALVES and self.head_dtype in (x.dtype, torch.float32):
            wide = self.head_dtype == torch.float32
            if governed.is_plain(x, weight, self.head_dtype):
                if not (wide and governed.is_tuned_faster(x, weight)):
                    theirs = functools.partial(
                        self.stock._apply_head, self, lm_head, x, embedding_bias
                    )
        logits = governed.run(x, weight, embedding_bias, theirs)
        return logits.view(*hidden_states.shape[:-1], logits.shape[-1])


def govern_head(processor: Any, lm_head: Any, governed: Governed) -> None:
    processor.fxprecision, processor.head_dtype = governed, governed.chain[0]
    lm_head._cpu_skip_gemm_dispatch = True  # a CPU build may pack the weight, and leave it empty
    _swap(processor, _Head)


def finish_after(module: Any, governed: Governed) -> None:
    """Give the finished logits the rest of the rule's chain."""
    if len(governed.chain) > 1:
        module.register_forward_hook(
            lambda _, __, logits: None if logits is None else governed.finished(logits)
        )

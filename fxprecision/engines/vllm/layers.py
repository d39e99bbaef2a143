"""What a gate or head runs under a rule: vLLM's kernel where that meets it, else ours.

Each keeps its class's name and gains one method, so subclasses and other plugins' layers are
served too. Top-k stays with vLLM, whose expert kernels, load balancing and capture live there.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fxprecision.aliases import Layer
from fxprecision.engines import layers
from fxprecision.engines.layers import EngineSite, gate_logits, swap
from fxprecision.errors import PolicyError
from fxprecision.ir import dtypes
from fxprecision.ops.gemm import as_rows


def gate_kernel(gate: Layer, x: Tensor, bias: Tensor | None) -> Callable[[], Tensor] | None:
    """Return vLLM's own way, if it gives true fp32 logits at every size and is not the slower."""
    engine_site, weight = gate.fxprecision, gate.weight
    plain = x.dtype == torch.bfloat16 and engine_site.is_plain(x, weight, torch.float32)
    if bias is not None or not plain:
        return None
    if weight.dtype == torch.bfloat16 and getattr(gate, "allow_cublas_router_gemm", False):
        # Tuning compares with cuBLAS, which vLLM replaces by a faster one for few tokens.
        special = getattr(gate, "allow_ll_bf16_gemm", False) and len(x) <= gate.LL_BF16_MAX_TOKENS
        if not special and engine_site.is_tuned_faster(x, weight):
            return None
    elif not getattr(gate, "allow_bf16x3_router_gemm", False):
        return None

    def theirs() -> Tensor:
        result = gate.stock.forward(gate, x)
        return result[0] if isinstance(result, tuple) else result

    return theirs


class _Gate:
    def forward(self: Layer, x: Tensor) -> Tensor | tuple[Tensor, Tensor | None]:
        logits = gate_logits(self, x, None if self.skip_bias_add else self.bias)
        return (logits, self.bias if self.skip_bias_add else None) if self.return_bias else logits


class _GateMethod:
    """Overrides for a gate's `quant_method`, which a LoRA wrapper calls in place of `forward`."""

    def apply(self, layer: Layer, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return gate_logits(layer, x, bias)

    process_weights_after_loading = layers.Unpacked.process_weights_after_loading


def take_over_gate(gate: Layer, engine_site: EngineSite) -> None:
    layers.register_gate(gate, engine_site, gate_kernel)
    if engine_site.chain[0] == torch.float32 and gate.out_dtype != torch.float32:
        gate.out_dtype = None
        gate.set_out_dtype(torch.float32)  # this opens vLLM's own fp32 kernels
    swap(gate, _Gate)
    gate.quant_method = copy.copy(gate.quant_method)
    swap(gate.quant_method, _GateMethod)


def prove_reads(runner: Layer, gate: Layer) -> None:
    """Hold a gate's logits to its rule where the expert kernel is given them."""
    runner.__dict__["fxprecision_gate"] = gate  # and not as a child, which would rename its weight
    swap(runner, _Runner)


class _Runner:
    def _apply_quant_method(
        self: Layer, hidden_states: Tensor, router_logits: Tensor, *rest: object, **named: object
    ) -> Any:
        logits = layers.as_read(self.fxprecision_gate, router_logits)
        return self.stock._apply_quant_method(self, hidden_states, logits, *rest, **named)


class _Head:
    """Overrides for `LogitsProcessor`. vLLM's scale and softcap follow, in the dtype returned."""

    def _apply_head(
        self: Layer, lm_head: Layer, hidden_states: Tensor, embedding_bias: Tensor | None
    ) -> Tensor:
        engine_site, x = self.fxprecision, as_rows(hidden_states)
        if layers.is_quantised(lm_head):  # a draft model may be given another head once it is built
            raise PolicyError(f"{engine_site.site.weight} has been replaced by a quantised head")
        weight, theirs = lm_head.weight, None
        if x.dtype == weight.dtype in dtypes.HALVES and self.head_dtype in (x.dtype, torch.float32):
            wide = self.head_dtype == torch.float32
            if engine_site.is_plain(x, weight, self.head_dtype):
                if not (wide and engine_site.is_tuned_faster(x, weight)):
                    stock = self.stock._apply_head
                    theirs = functools.partial(stock, self, lm_head, x, embedding_bias)
        logits = engine_site.run(x, weight, embedding_bias, theirs)
        return logits.view(*hidden_states.shape[:-1], logits.shape[-1])


def take_over_head(processor: Layer, lm_head: Layer, engine_site: EngineSite) -> None:
    processor.fxprecision, processor.head_dtype = engine_site, engine_site.chain[0]
    lm_head._cpu_skip_gemm_dispatch = True  # a CPU build may pack the weight, and leave it empty
    swap(processor, _Head)


def finish_after(module: nn.Module, engine_site: EngineSite) -> None:
    """Give the finished logits the rest of the rule's chain."""
    if len(engine_site.chain) > 1:
        module.register_forward_hook(
            lambda _, __, logits: None if logits is None else engine_site.finished(logits)
        )

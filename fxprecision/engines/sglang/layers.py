"""Finding SGLang's gates, and what a governed gate or head runs. Top-k stays with SGLang."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fxprecision.engines import layers
from fxprecision.engines.engine_site import EngineSite
from fxprecision.engines.sglang import hooks
from fxprecision.errors import PolicyError
from fxprecision.ops.gemm import as_rows


def gate_in(block: nn.Module) -> nn.Module | None:
    """Return the layer that has a row for each expert of the block around a top-k.

    Gates have no common class. That this one's logits do reach the top-k is proved later.
    """
    counts = [getattr(module, "num_experts", None) for module in block.modules()]
    most = max((count for count in counts if isinstance(count, int)), default=0)
    linear, replicated = hooks.find(*hooks.LINEAR), hooks.find(*hooks.REPLICATED)
    rows: dict[nn.Module, int] = {}
    for module in block.modules():
        if isinstance(module, replicated):  # which may be quantised, and have no plain weight
            rows[module] = module.output_size
        elif (
            not isinstance(module, linear) and getattr(getattr(module, "weight", 0), "ndim", 0) == 2
        ):
            rows[module] = len(module.weight)  # type: ignore[arg-type]
    # The experts' own count includes any shared and redundant ones.
    return max(
        (m for m, count in rows.items() if 1 < count <= most), key=rows.__getitem__, default=None
    )


class _Gate:
    def forward(self: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return layers.gate_logits(self, hidden_states, getattr(self, "bias", None))


class _LinearGate:
    def forward(self: Any, x: Tensor) -> Any:
        now, later = (None, self.bias) if self.skip_bias_add else (self.bias, None)
        return layers.gate_logits(self, x, now), later


def _keep_unpacked(layer: Any) -> None:
    if getattr(layer, "quant_method", None) is not None:
        layer.quant_method = copy.copy(layer.quant_method)
        layers.swap(layer.quant_method, layers.Unpacked)


def govern_gate(gate: Any, governed: EngineSite) -> None:
    layers.enrol(gate, governed)
    layers.swap(gate, _LinearGate if isinstance(gate, hooks.find(*hooks.LINEAR)) else _Gate)
    _keep_unpacked(gate)


class _Head:
    """Overrides for `LogitsProcessor`. SGLang's scale follows the GEMM, in the dtype returned."""

    def _compute_lm_head(self: Any, hidden_states: Tensor, lm_head: Any, *_: Any, **__: Any) -> Any:
        governed = self.fxprecision
        if hasattr(lm_head, "set_lora") or layers.is_quantised(lm_head):
            raise PolicyError(
                f"{governed.site.weight} has an adapter, or has been replaced by a quantised head; "
                "give the policy no rule for lm_head"
            )
        logits = governed.run(as_rows(hidden_states), lm_head.weight, None, None)
        return logits.view(*hidden_states.shape[:-1], logits.shape[-1])

    def _get_logits(self: Any, *arguments: Any, **named: Any) -> Tensor:
        logits = self.stock._get_logits(self, *arguments, **named)
        rounds = self.fxprecision.chain[1:] not in ((), (torch.float32,))
        return logits.copy_(self.fxprecision.finished(logits)) if rounds else logits


def govern_head(processor: Any, lm_head: Any, governed: EngineSite) -> None:
    if torch.float64 in governed.chain:
        raise PolicyError(f"{governed.site.module}: SGLang's sampler takes no float64 logits")
    processor.fxprecision, processor.use_fp32_lm_head = governed, False
    processor.use_fp32_lm_head_output = governed.chain[0] == torch.float32  # it sizes buffers by it
    if processor.final_logit_softcapping and governed.chain[0] != torch.float32:
        governed.site.notes.append("SGLang applies its softcap in fp32")
    layers.swap(processor, _Head)
    _keep_unpacked(lm_head)

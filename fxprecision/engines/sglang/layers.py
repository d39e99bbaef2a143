"""Finding SGLang's gates, and what a gate or head runs under a rule. Top-k stays with SGLang."""

import copy

import torch
from torch import Tensor, nn

from fxprecision.aliases import Layer
from fxprecision.engines import layers
from fxprecision.engines.layers import EngineSite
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
        weight = getattr(module, "weight", None)
        if isinstance(module, replicated):  # which may be quantised, and have no plain weight
            rows[module] = module.output_size
        elif not isinstance(module, linear) and getattr(weight, "ndim", 0) == 2:
            rows[module] = len(module.weight)  # type: ignore[arg-type]
    # The experts' own count includes any shared and redundant ones.
    fitting = [module for module, count in rows.items() if 1 < count <= most]
    return max(fitting, key=rows.__getitem__, default=None)


class _Gate:
    def forward(self: Layer, hidden_states: Tensor, *_: object, **__: object) -> Tensor:
        return layers.gate_logits(self, hidden_states, getattr(self, "bias", None))


class _LinearGate:
    def forward(self: Layer, x: Tensor) -> tuple[Tensor, Tensor | None]:
        now, later = (None, self.bias) if self.skip_bias_add else (self.bias, None)
        return layers.gate_logits(self, x, now), later


def _keep_unpacked(layer: Layer) -> None:
    if getattr(layer, "quant_method", None) is not None:
        layer.quant_method = copy.copy(layer.quant_method)
        layers.swap(layer.quant_method, layers.Unpacked)


def take_over_gate(gate: Layer, engine_site: EngineSite) -> None:
    layers.register_gate(gate, engine_site)
    layers.swap(gate, _LinearGate if isinstance(gate, hooks.find(*hooks.LINEAR)) else _Gate)
    _keep_unpacked(gate)


class _Head:
    """Overrides for `LogitsProcessor`. SGLang's scale follows the GEMM, in the dtype returned."""

    def _compute_lm_head(
        self: Layer, hidden_states: Tensor, lm_head: Layer, *_: object, **__: object
    ) -> Tensor:
        engine_site = self.fxprecision
        if hasattr(lm_head, "set_lora") or layers.is_quantised(lm_head):
            raise PolicyError(
                f"{engine_site.site.weight} has an adapter, or has been replaced by a quantised "
                "head; give the policy no rule for lm_head"
            )
        logits = engine_site.run(as_rows(hidden_states), lm_head.weight, None, None)
        return logits.view(*hidden_states.shape[:-1], logits.shape[-1])

    def _get_logits(self: Layer, *arguments: object, **named: object) -> Tensor:
        logits = self.stock._get_logits(self, *arguments, **named)
        rounds = self.fxprecision.chain[1:] not in ((), (torch.float32,))
        return logits.copy_(self.fxprecision.finished(logits)) if rounds else logits


def take_over_head(processor: Layer, lm_head: Layer, engine_site: EngineSite) -> None:
    if torch.float64 in engine_site.chain:
        raise PolicyError(f"{engine_site.site.module}: SGLang's sampler takes no float64 logits")
    processor.fxprecision, processor.use_fp32_lm_head = engine_site, False
    # It sizes its buffers by this.
    processor.use_fp32_lm_head_output = engine_site.chain[0] == torch.float32
    if processor.final_logit_softcapping and engine_site.chain[0] != torch.float32:
        engine_site.site.notes.append("SGLang applies its softcap in fp32")
    layers.swap(processor, _Head)
    _keep_unpacked(lm_head)

"""Sending vLLM a LoRA adapter beside the base weights, where TRL would merge the two.

A merged weight is rounded to 16 bits, which loses most of a small update. peft keeps the two apart.
"""

import contextlib
import functools
import importlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from fxprecision._torch import nn_modules
from fxprecision.aliases import Function, GRPOTrainer, Json, Layer
from fxprecision.binding.runtime import mode
from fxprecision.engines.model_setup import ADAPTER_PARTS, kernel_of, plain_name
from fxprecision.ops import sharded
from fxprecision.patching import replaced, wrapped


def _layers(model: nn.Module) -> dict[str, Layer]:
    from peft.tuners.lora import LoraLayer

    layers: dict[str, Layer] = dict(nn_modules.uncompiled(model).named_modules())
    return {
        plain_name(name): layer
        for name, layer in layers.items()
        if isinstance(layer, LoraLayer) and set(layer.active_adapters) & set(layer.scaling)
    }


def _is_sent(name: str, layer: Layer, hosted: Json) -> bool:
    active = set(layer.active_adapters) & set(layer.lora_A)
    plain = len(active) == 1 and not active & set(layer.lora_variant)
    return plain and name in hosted["adaptable"] and not hasattr(layer, "parameter_name")


def merged_inexactly(model: nn.Module, hosted: Json) -> list[str]:
    """Name the adapted layers that cannot have peft's bits. peft itself merges those of experts."""
    return [
        name
        for name, layer in _layers(model).items()
        if not (_is_sent(name, layer, hosted) or hasattr(layer, "parameter_name"))
    ]


def send_apart(trainer: GRPOTrainer, hosted: Json, patches: contextlib.ExitStack) -> None:
    """Change what TRL's `sync_weights` sends, until `patches` is closed."""
    generation = trainer.vllm_generation
    patches.enter_context(
        wrapped(generation, "_iter_named_params", functools.partial(_weights, trainer, hosted))
    )
    # For a server TRL lists the names once. Whatever it has listed is out of date, now and after.
    generation._weight_metadata = None
    patches.callback(setattr, generation, "_weight_metadata", None)


def _weights(trainer: GRPOTrainer, hosted: Json, own: Function) -> Iterator[tuple[str, Tensor]]:
    sent = {
        layer: name
        for name, layer in _layers(trainer.model).items()
        if _is_sent(name, layer, hosted)
    }
    kernel = kernel_of(trainer.model)
    trl = importlib.import_module("trl.generation.vllm_generation")
    merge = trl._merge_lora

    def unless_sent(layer: Layer, weight: Tensor) -> Tensor:
        if layer in sent:
            return weight
        if sharded.is_sharded(weight):
            return merge(layer, weight)
        return mode.with_body(kernel, _as_in_a_pass, (merge, layer, weight), {})

    with replaced(trl, "_merge_lora", unless_sent):
        yield from own()
    for layer, name in sent.items():
        (active,) = set(layer.active_adapters) & set(layer.lora_A)
        factors = [layer.lora_A[active].weight, layer.lora_B[active].weight]
        with trainer.vllm_generation._dist.gather_params(factors):
            whole = [each.full_tensor() if sharded.is_sharded(each) else each for each in factors]
            scaling = whole[0].new_tensor([layer.scaling[active]], dtype=torch.float32)
            for part, values in zip(ADAPTER_PARTS, (*whole, scaling), strict=True):
                yield f"{name}.{part}", values.detach()


@torch.no_grad()
def _as_in_a_pass(merge: Function, layer: Layer, weight: Tensor) -> Tensor:
    """peft adds an adapter to the weights of experts with one rounding, and TRL with two."""
    if getattr(layer, "num_experts", 1) == 1 or len(layer.active_adapters) > 1:
        return merge(layer, weight)
    left, right, scaling = layer.get_delta_factors(layer.active_adapters[0])
    with torch.autocast(weight.device.type, enabled=False):
        return torch.baddbmm(weight, left, right, alpha=scaling)

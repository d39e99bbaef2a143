"""Deciding what each module does under a rule for the body."""

import inspect

import torch
from torch import Tensor, nn

from fxprecision._torch import nn_modules
from fxprecision.aliases import PreTrainedModel
from fxprecision.binding.runtime.body_parts import BodyPart, BodyState
from fxprecision.binding.runtime.positions import KINDS, Positions, spans_of
from fxprecision.body import recurrent, rotary
from fxprecision.ir import dtypes
from fxprecision.policy.model import Policy, body_rules, kernel_at
from fxprecision.semantics.names import plain_path


def half_of(model: nn.Module) -> tuple[str, torch.dtype] | None:
    """The largest weight decides, since adapters, norms and routers may be in fp32."""
    weights = [p for p in model.parameters() if p.is_floating_point()]
    largest = max(weights, key=Tensor.numel, default=None)
    if largest is None or largest.dtype not in dtypes.HALVES or largest.is_meta:
        return None
    device = largest.device.type
    return None if torch.is_autocast_enabled(device) else (device, largest.dtype)


def plan(model: nn.Module, policy: Policy) -> dict[str, BodyPart]:
    """Return a part for each module that has a `forward`, by its path; none without a body rule."""
    if not body_rules(policy):
        return {}
    record = BodyState(half=half_of(model), files=recurrent.files_of(model))
    decoders, parts = decoders_in(model), {}
    for path, module in model.named_modules():
        own = "forward" in vars(module) or type(module).forward is not nn.Module.forward
        foreign = isinstance(module, getattr(torch.jit, "ScriptModule", ()))
        if own and not foreign and nn_modules.uncompiled(module) is module:
            name = plain_path(path)
            parts[path] = BodyPart(name, kernel_at(policy, name), record)
            if parts[path].kernel is not None:
                parts[path].longest = rotary.rescales_beyond(module)
                parts[path].positions = decoders.get(module)
    return parts


def can_be_masked(module: PreTrainedModel) -> bool:
    """Whether our masks are of the kind that this decoder's attention takes."""
    config = module.config.get_text_config()
    causal = getattr(config, "is_causal", True)
    causal = causal and getattr(config, "use_bidirectional_attention", None) not in (True, "all")
    known = set(spans_of(config)) <= set(KINDS)
    return causal and known


def _parameters(module: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(type(module).forward).parameters)[1:]


def _takes_positions(module: nn.Module) -> bool:
    is_a_model = getattr(type(module), "main_input_name", None) == "input_ids"
    return is_a_model and {"position_ids", "attention_mask"} <= set(_parameters(module))


def _counts_otherwise(model: PreTrainedModel) -> bool:
    """Whether a model has positions of its own kind, as along an image's axes."""
    own = [vars(kind) for kind in type(model).__mro__ if kind.__name__ != "GenerationMixin"]
    if any({"get_rope_index", "_prepare_position_ids_for_generation"} & set(each) for each in own):
        return True
    methods = [each[name] for each in own if (name := "prepare_inputs_for_generation") in each]
    return any("position_ids" in inspect.unwrap(m).__code__.co_consts for m in methods)


def is_causal(model: PreTrainedModel) -> bool:
    """Whether a Hugging Face model is a decoder, although it may have a classifier's head."""
    attends = any(getattr(module, "is_causal", None) is True for module in model.modules())
    return (model.can_generate() or attends) and not model.config.is_encoder_decoder


def decoders_in(model: nn.Module) -> dict[nn.Module, Positions]:
    """Return the innermost decoders, and the wrappers that may make their masks for them."""
    models: list[PreTrainedModel] = [*filter(_takes_positions, model.modules())]
    if not any(map(is_causal, models)):
        return {}
    found, plain = {}, not any(map(_counts_otherwise, models))
    for each in models:
        wraps = sum(map(_takes_positions, each.modules())) > 1
        if not wraps or (plain and each.config.get_text_config() is not each.config):
            found[each] = Positions(_parameters(each), wraps)
    return found

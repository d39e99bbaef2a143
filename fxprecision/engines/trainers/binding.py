"""Binding a transformers or TRL trainer: all of its models, and the log-probs of its loss."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fxprecision import torch_private
from fxprecision.binding.handle import Handle, Prepared
from fxprecision.engines.trainers import rollouts, sampler
from fxprecision.errors import PrecisionWarning
from fxprecision.policy.model import Policy, PolicySource, resolve
from fxprecision.report.bound import bindings_in, sites_in
from fxprecision.tracing import recording

_MODELS = ("model", "ref_model", "teacher_model")


def bind_trainer(
    trainer: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    policy: "PolicySource | None",
    convert_weights: bool,
    replay: bool,
) -> Handle:
    """Bind each of a trainer's models. The arguments are those of `apply`.

    Every model is surveyed before any is bound, so an error leaves all as they were.
    """
    loaded = resolve(policy)
    uses_trl = any(kind.__module__.split(".")[0] == "trl" for kind in type(trainer).__mro__)
    if uses_trl:
        from fxprecision.engines.trainers import trl_head

        trl_head.check_hook()
        _warn_of_other_paths(trainer, loaded, trl_head.is_used_by(trainer.model))
    if replay:
        rollouts.check(trainer)
    found = [getattr(trainer, name, None) for name in _MODELS]
    models = {id(m): torch_private.uncompiled(m) for m in found if isinstance(m, nn.Module)}
    undo: list[Any] = []

    def prepared(model: nn.Module) -> tuple[nn.Module, Prepared]:
        inputs = recording.example_inputs(model, args, kwargs)
        return model, Prepared(model, inputs, loaded, convert_weights)

    def bind(model: nn.Module, ready: Prepared) -> Handle:
        handle = ready.bind()
        undo.append(handle.remove)
        for site in sites_in(model):
            site.serves_a_trainer = True
        for _, binding in bindings_in(model):
            if binding.body is not None:
                binding.body.record.autocast = _autocast_of(trainer)
        return handle

    def remove() -> None:
        vars(trainer).pop("call_model_init", None)
        while undo:
            undo.pop()()

    ready = [prepared(model) for model in models.values()]
    try:
        reports = [bind(*pair).report for pair in ready]
        rollouts.stop(trainer)  # of an earlier `apply`
        if replay:
            undo.append(rollouts.Rollouts(trainer).stop)
    except BaseException:
        remove()
        raise
    if uses_trl:
        trl_head.install()
    if getattr(trainer, "model_init", None) is not None:  # `train` builds its model anew
        build = trainer.call_model_init

        def build_and_bind(*arguments: Any, **named: Any) -> nn.Module:
            model = build(*arguments, **named)
            bind(*prepared(model))
            return model

        trainer.call_model_init = build_and_bind
    return Handle(reports[0], remove)


def _autocast_of(trainer: Any) -> tuple[str, torch.dtype] | None:
    """Return the autocast of a trainer's passes. With an adapter, `generate` would run without."""
    accelerator = trainer.accelerator
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision)
    return (accelerator.device.type, dtype) if dtype and accelerator.native_amp else None


def _warn_of_other_paths(trainer: Any, policy: Policy, fused: bool) -> None:
    lines = []
    if not fused:
        lines.append(
            f"{type(trainer).__name__} does not take log-probs from TRL's fused head. If it "
            "multiplies the head's weight itself, that is outside the policy; fxprecision.watch "
            "around trainer.train() tells"
        )
    if getattr(trainer.args, "use_vllm", False):
        lines += sampler.differences(trainer, policy, _autocast_of(trainer) is not None)
    for line in lines:
        warnings.warn(f"fxprecision: {line}", PrecisionWarning, stacklevel=4)

"""Binding a transformers or TRL trainer: all of its models, and the log-probs of its loss."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from fxprecision._torch import nn_modules
from fxprecision.aliases import Function, Trainer
from fxprecision.binding.applying import Handle, Prepared, enforce
from fxprecision.engines.trainers import (
    logprob_gap,
    master_weights,
    reference,
    rollouts,
    sampler,
    sent_adapters,
    vllm_sampler,
)
from fxprecision.engines.trainers.vllm_sampler import Served
from fxprecision.errors import PolicyError, warn
from fxprecision.patching import replaced, wrapped
from fxprecision.policy.model import Policy, PolicySource, body_rules, resolve
from fxprecision.report.bound import bindings_in, sites_in
from fxprecision.tracing import recording

_PATCHES = "_fxprecision_patches"  # on a trainer: what the latest `apply` has changed in it


def bind_trainer(
    trainer: Trainer,
    args: object,
    kwargs: Mapping[str, object] | None,
    policy: "PolicySource | None",
    convert_weights: bool,
    replay: bool,
) -> Handle:
    """Bind each of a trainer's models. The arguments are those of `apply`.

    Every model is surveyed before any is bound, so an error leaves all as they were.
    """
    loaded = resolve(policy)
    uses_trl = any(kind.__module__.split(".")[0] == "trl" for kind in type(trainer).__mro__)
    lines, patches, bound = list[str](), contextlib.ExitStack(), contextlib.ExitStack()
    served = vllm_sampler.served_for(trainer)
    hosted = served.hosted if served and served.policy == loaded else None
    if uses_trl:
        from fxprecision.engines.trainers import trl_head

        trl_head.check_hook()
        lines += _of_the_sampler(trainer, loaded, served)
    if replay:
        rollouts.check(trainer, served, bool(hosted))
    lost = reference.unsupported_reason(trainer) if reference.is_precomputed(trainer) else None

    def prepared(model: nn.Module, is_main: bool = True) -> Prepared:
        scores = not is_main and not hasattr(model, "generate")  # as a reward model does
        own = scores and getattr(model, "main_input_name", None) == "input_ids"
        inputs = recording.example_inputs(model, *(((), None) if own else (args, kwargs)))
        return Prepared(model, inputs, loaded, convert_weights, needs_sites=not scores)

    def bind(model: nn.Module, ready: Prepared) -> Handle:
        handle = bound.enter_context(ready.bind())
        for site in sites_in(model):
            site.serves_a_trainer = True
        for _, binding in bindings_in(model):
            if binding.body is not None:
                binding.body.record.autocast = _autocast_of(trainer)
        return handle

    def build_and_bind(
        build: Callable[..., nn.Module], *given: object, **named: object
    ) -> nn.Module:
        model = build(*given, **named)
        bind(model, prepared(model))
        return model

    ready: dict[nn.Module, Prepared] = {}
    for name, model in _models_of(trainer).items():
        try:
            ready[model] = prepared(model, not ready)
        except (ValueError, TypeError, RuntimeError) as error:
            if not ready or hasattr(model, "generate") or isinstance(error, PolicyError):
                raise
            lines.append(f"the trainer's {name} is left as it is ({error}); call apply on it")
    for line in lines + [lost] * bool(lost):
        warn(line, 3)
    try:
        reports = [bind(*pair).report for pair in ready.items()]
        vars(trainer).get(_PATCHES, patches).close()
        patches.enter_context(replaced(trainer, _PATCHES, patches))
        if uses_trl:
            trl_head.install()
        if uses_trl and not trl_head.is_used_by(trainer.model):  # it multiplies heads by itself
            within = functools.partial(_enforced, trainer)
            patches.enter_context(wrapped(trainer, rollouts.LOSS, within))
        if reference.is_precomputed(trainer) and not lost:
            reference.compute_again(trainer, loaded, patches)
        if replay:
            rollouts.Rollouts(trainer, served, patches)
        if (
            hosted
            and (half := _autocast_of(trainer))
            and master_weights.are_needed(trainer, hosted, half)
        ):
            master_weights.keep(trainer, hosted, half, patches)
            reports[0].notes.append(master_weights.NOTE)
        if hosted and hasattr(trainer.model, "peft_config"):
            sent_adapters.send_apart(trainer, hosted, patches)
        if logprob_gap.can_be_logged(trainer):
            causes = functools.partial(_causes_of_a_gap, trainer, loaded, served)
            logprob_gap.Gap(trainer, causes if body_rules(loaded) else None, patches)
        if getattr(trainer, "model_init", None) is not None:  # `train` builds its model anew
            patches.enter_context(wrapped(trainer, "call_model_init", build_and_bind))
    except BaseException:
        patches.close()
        bound.close()
        raise
    return Handle(reports[0], bound.close, patches.close)


def _models_of(trainer: Trainer) -> dict[str, nn.Module]:
    """Return each model that a trainer holds, also in a list or a dict, with its own first."""
    found, seen = {}, set[nn.Module]()
    for name, value in {"model": trainer.model, **vars(trainer)}.items():
        value = dict(enumerate(value)) if isinstance(value, list | tuple) else value
        for key, each in value.items() if isinstance(value, dict) else [(None, value)]:
            if isinstance(each, nn.Module) and any(True for _ in each.parameters()):
                model = nn_modules.uncompiled(each)
                if seen.isdisjoint(inside := set(model.modules())):
                    found[name if key is None else f"{name}[{key!r}]"] = model
                    seen |= inside
    return found


def _enforced(trainer: Trainer, method: Function, *args: object, **kwargs: object) -> Any:
    models = nn.ModuleList(_models_of(trainer).values())
    with enforce(models) if any(sites_in(models)) else contextlib.nullcontext():
        return method(*args, **kwargs)


def _autocast_of(trainer: Trainer) -> tuple[str, torch.dtype] | None:
    """Return the autocast of a trainer's passes. With an adapter, `generate` would run without."""
    accelerator = trainer.accelerator
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision)
    return (accelerator.device.type, dtype) if dtype and accelerator.native_amp else None


def _of_the_sampler(trainer: Trainer, policy: Policy, served: Served | None) -> list[str]:
    promised = body_rules(policy) and logprob_gap.can_be_logged(trainer)
    lines = sampler.reshaping(trainer) if promised else []
    if getattr(trainer.args, "use_vllm", False):
        lines += sampler.differences(trainer, policy, served, _autocast_of(trainer))
    return lines


def _causes_of_a_gap(trainer: Trainer, policy: Policy, served: Served | None) -> str:
    parts = [binding.body for _, binding in bindings_in(trainer.model) if binding.body]
    causes = _of_the_sampler(trainer, policy, served)
    causes += [str(finding) for part in parts[:1] for finding in part.record.told.values()]
    causes += [f"no rule covers {p.path or 'the model'}" for p in parts if p.kernel is None][:1]
    if getattr(trainer, "rollout_func", None) is not None:
        causes.append("the sampler's come from rollout_func")
    return "; ".join(causes) or "fxprecision.gap(model, input_ids) finds the op where they part"

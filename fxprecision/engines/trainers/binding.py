"""Binding a transformers or TRL trainer: all of its models, and the log-probs of its loss."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from fxprecision import torch_private
from fxprecision.binding.handle import Handle, Prepared
from fxprecision.errors import PrecisionWarning
from fxprecision.policy.model import Policy, PolicySource, resolve
from fxprecision.report.bound import sites_in
from fxprecision.tracing import recording

_MODELS = ("model", "ref_model", "teacher_model")


def bind_trainer(
    trainer: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None,
    policy: "PolicySource | None",
    convert_weights: bool,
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
    found = [getattr(trainer, name, None) for name in _MODELS]
    models = {id(m): torch_private.uncompiled(m) for m in found if isinstance(m, nn.Module)}
    undo: list[Any] = []

    def prepared(model: nn.Module) -> tuple[nn.Module, Prepared]:
        return model, Prepared(model, recording.example_inputs(model, args, kwargs), loaded)

    def bind(model: nn.Module, ready: Prepared) -> Handle:
        handle = ready.bind(convert_weights)
        undo.append(handle.remove)
        for site in sites_in(model):
            site.serves_a_trainer = True
        return handle

    def remove() -> None:
        vars(trainer).pop("call_model_init", None)
        while undo:
            undo.pop()()

    ready = [prepared(model) for model in models.values()]
    try:
        reports = [bind(*pair).report for pair in ready]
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


def _warn_of_other_paths(trainer: Any, policy: Policy, fused: bool) -> None:
    lines = []
    if not fused:
        lines.append(
            f"{type(trainer).__name__} does not take log-probs from TRL's fused head. If it "
            "multiplies the head's weight itself, that is outside the policy; fxprecision.watch "
            "around trainer.train() tells"
        )
    served = os.environ.get("FXPRECISION_POLICY")
    if getattr(trainer.args, "use_vllm", False) and not (served and resolve(served) == policy):
        lines.append(
            f"vLLM generates for this trainer. Start it with FXPRECISION_POLICY naming "
            f"{policy!r}, or the sampler and the trainer will differ more than before"
        )
    for line in lines:
        warnings.warn(f"fxprecision: {line}", PrecisionWarning, stacklevel=4)

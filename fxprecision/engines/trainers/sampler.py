"""Comparing a TRL trainer with the vLLM that generates for it."""

import os
from typing import Any

from fxprecision.engines.model_setup import dtype_of, setup_of
from fxprecision.ir import dtypes
from fxprecision.policy.model import Policy, body_rules, resolve


def differences(trainer: Any, policy: Policy, autocast: bool) -> list[str]:
    """Return a warning for each way in which the two will agree less than the policy allows."""
    llm, model = getattr(getattr(trainer, "vllm_generation", None), "llm", None), trainer.model
    if llm is None:  # a server, which was most likely started from the same environment
        served = os.environ.get("FXPRECISION_POLICY")
    else:
        served = llm.llm_engine.vllm_config.additional_config.get("fxprecision", {}).get("policy")
    if not (served and resolve(served) == policy):
        return [
            f"vLLM generates for this trainer. Start it with FXPRECISION_POLICY naming "
            f"{policy!r}, or the sampler and the trainer will differ more than before"
        ]
    if not body_rules(policy):
        return []
    causes = []
    if hasattr(model, "peft_config"):
        causes.append("vLLM is sent the adapter merged into its weights")
    if autocast and dtype_of(model) not in dtypes.HALVES:
        causes.append("the trainer runs fp32 weights under autocast, and vLLM does not")
    if llm is not None and (theirs := llm.apply_model(_setup)[0]) != setup_of(model):
        causes.append(f"the trainer has {setup_of(model)}, but vLLM has {theirs}")
    return [f"{cause}, so the sampler will not have the trainer's bits" for cause in causes]


def _setup(served: Any) -> str:
    return setup_of(served.hosted.model) if hasattr(served, "hosted") else "kernels of its own"

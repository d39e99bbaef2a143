"""Comparing a TRL trainer with what generates for it."""

import os

from fxprecision.aliases import GRPOTrainer
from fxprecision.engines.model_setup import dtype_of, setup_of
from fxprecision.ir import dtypes
from fxprecision.policy.model import Policy, body_rules, resolve

# Each option that reshapes the sampler's distribution, with the values at which it does not.
_RESHAPES: dict[str, tuple[object, ...]] = {
    "top_p": (1.0,), "top_k": (0, -1), "min_p": (0.0,), "repetition_penalty": (1.0,),
    "typical_p": (1.0,), "epsilon_cutoff": (0.0,), "eta_cutoff": (0.0,), "top_h": (1.0,),
    "no_repeat_ngram_size": (0,), "min_new_tokens": (0,), "min_tokens": (0,), "min_length": (0,),
    "presence_penalty": (0.0,), "frequency_penalty": (0.0,), "suppress_tokens": ([],),
    "bad_words_ids": ([],), "sequence_bias": ([],), "logit_bias": ({},),
}  # fmt: skip


def reshaping(trainer: GRPOTrainer) -> list[str]:
    """Return a warning if the sampler draws from another distribution than the loss scores."""
    args, config = trainer.args, getattr(trainer, "generation_config", None)
    given = {**vars(args), **(getattr(args, "generation_kwargs", None) or {})}
    given = given if config is None else vars(config)
    plain = _RESHAPES | {"temperature": (trainer.temperature,)}
    if getattr(getattr(trainer, "vllm_generation", None), "return_sampling_mask", False):
        plain = {k: v for k, v in plain.items() if k not in ("top_p", "top_k", "min_p")}
    found = [name for name, values in plain.items() if given.get(name) not in (None, *values)]
    if not found:
        return []
    named = ", ".join(f"{name}={given[name]}" for name in found)
    remedy = ", ".join(f"{name}={plain[name][0]}" for name in found)
    return [
        f"with {named} the sampler draws from another distribution than the loss scores, so the "
        f"importance ratio is not 1; set {remedy}"
    ]


def differences(trainer: GRPOTrainer, policy: Policy, autocast: bool) -> list[str]:
    """Return a warning for each way in which vLLM will agree less than the policy allows."""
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


def _setup(served: object) -> str:
    return setup_of(served.hosted.model) if hasattr(served, "hosted") else "kernels of its own"

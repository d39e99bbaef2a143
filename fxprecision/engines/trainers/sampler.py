"""Comparing a TRL trainer with what generates for it."""

import torch

from fxprecision.aliases import GRPOTrainer
from fxprecision.engines.model_setup import dtype_of, plain_name, setup_of
from fxprecision.engines.trainers import master_weights, sent_adapters
from fxprecision.engines.trainers.vllm_sampler import Served
from fxprecision.policy.model import Policy, body_rules
from fxprecision.tracing.rounded import MIXED_PRECISION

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


def differences(
    trainer: GRPOTrainer,
    policy: Policy,
    served: Served | None,
    autocast: tuple[str, torch.dtype] | None,
) -> list[str]:
    """Return a warning for each way in which vLLM will agree less than the policy allows."""
    if served is None or served.policy != policy:
        return [
            f"vLLM generates for this trainer. Start it with FXPRECISION_POLICY naming "
            f"{policy!r}, or the sampler and the trainer will differ more than before"
        ]
    if not body_rules(policy):
        return []
    causes, model, hosted = [], trainer.model, served.hosted
    rounds = hosted is not None and master_weights.are_needed(trainer, hosted, autocast)
    ours = setup_of(model, autocast[1] if autocast and rounds else None)
    if ours != (theirs := hosted["described"] if hosted else "kernels of its own"):
        causes.append(f"the trainer has {ours}, but vLLM has {theirs}")
    if autocast and not rounds and dtype_of(model) == torch.float32:
        causes.append("the trainer runs fp32 weights under autocast, and vLLM does not")
    if hosted and rounds and (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
        weights = {plain_name(name) for name, _ in model.named_parameters()}
        if wide := weights & set(map(plain_name, hosted["in_fp32"])):
            causes.append(f"the trainer rounds {min(wide)}, but vLLM lacks {MIXED_PRECISION}=1")
    if hosted and hasattr(model, "peft_config"):
        merged = sent_adapters.merged_inexactly(model, hosted)[:1]
        causes += [f"vLLM is sent the adapter of {name} merged into its weight" for name in merged]
    return [f"{cause}, so the sampler will not have the trainer's bits" for cause in causes]

"""Every part of verl that the plugin relies on. One that has moved stops the process."""

import functools
import importlib

from fxprecision.engines import hooks

_FSDP = "verl.workers.engine.fsdp.transformer_impl"

# The module, the name in it, and the parameters that a function must begin with.
ENVIRONMENT = ("verl.trainer.constants_ppo", "get_ppo_ray_runtime_env")
ROLLOUT = ("verl.workers.config.rollout", "RolloutConfig.__post_init__", "self")
NEW_ENGINE = ("verl.workers.engine.base", "EngineRegistry.new", "model_type", "backend")
ENGINE = (_FSDP, "FSDPEngine")
SHARD = (_FSDP, "FSDPEngine._build_fsdp_module", "self", "module")
PRECISION = (_FSDP, "MixedPrecisionPolicy")
OUTPUTS = (_FSDP, "FSDPEngineWithLMHead.prepare_model_outputs", "self", "output")
LOG_PROBS = (_FSDP, "logprobs_from_logits", "logits", "labels")
BANNED = ("verl.workers.rollout.utils", "get_vision_placeholder_token_ids", "processor")

find = functools.partial(hooks.find, "verl", "0.9")


def owner_of(hook: tuple[str, ...]) -> tuple[object, str]:
    """Return the module or class that holds a hook, and its name there."""
    find(*hook)
    outer, _, name = hook[1].rpartition(".")
    return find(hook[0], outer) if outer else importlib.import_module(hook[0]), name

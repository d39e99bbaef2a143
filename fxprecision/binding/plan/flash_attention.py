"""Taking a model of transformers off FlashAttention, which has its own order of summation."""

from typing import NamedTuple

from torch import nn

from fxprecision.aliases import PreTrainedConfig
from fxprecision.policy.model import Policy, kernel_at
from fxprecision.semantics.names import plain_path


class Switch(NamedTuple):
    config: PreTrainedConfig
    loaded: str  # the name of the attention that it was loaded with
    ours: str


def switches(model: nn.Module, policy: Policy) -> list[Switch]:
    """Our kernel serves "sdpa". It has no softcap and no sinks, which only "eager" computes."""
    found = {}
    for path, module in model.named_modules():
        if hasattr(module, "_supports_sdpa") and kernel_at(policy, plain_path(path)):
            config: PreTrainedConfig = module.config
            fits = module._supports_sdpa and not getattr(config, "attn_logit_softcapping", None)
            if "flash" in (loaded := str(config._attn_implementation)):
                found[id(config)] = Switch(config, loaded, "sdpa" if fits else "eager")
    return list(found.values())


def replace(old: list[Switch], new: list[Switch]) -> None:
    """Undo the `old` switches, and make the `new` ones."""
    for each in old:
        each.config._attn_implementation = {"": each.loaded}  # "" leaves its sub-configs alone
    for each in new:
        each.config._attn_implementation = {"": each.ours}

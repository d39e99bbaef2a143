"""Reading the plugin's options, in the process that builds the engine's config."""

import os
from typing import Any, NamedTuple

from fxprecision import __version__
from fxprecision.engines.vllm import seams
from fxprecision.engines.vllm.plugin import KEY
from fxprecision.errors import PolicyError, suggest
from fxprecision.ir.spec import KERNELS
from fxprecision.policy.model import Policy, resolve

_OPTIONS = ("policy", "kernel", "dump")


class Settings(NamedTuple):
    policy: Policy
    kernel: str
    dump: str | None


def resolve_into(config: Any) -> Settings:
    """Put the policy's meaning into `additional_config`, and return the settings.

    From there it reaches every worker, on any machine, and the key of vLLM's compile cache.
    """
    seams.check_version()
    seams.find(*seams.WORKER)
    extra = config.additional_config
    if not isinstance(extra, dict):
        raise PolicyError("fxprecision needs vLLM's additional_config to be a dict")
    given = extra.get(KEY, {})
    if not isinstance(given, dict):
        raise PolicyError(f'additional_config["{KEY}"] must be a mapping such as {{"policy": ...}}')
    for key in given.keys() - {*_OPTIONS, "resolved"}:
        raise PolicyError(f"unknown fxprecision option {key!r}; {suggest(key, _OPTIONS)}")
    kernel = given.get("kernel", "auto")
    dump = given.get("dump") or os.environ.get("FXPRECISION_DUMP")
    if kernel not in KERNELS:
        raise PolicyError(f"unknown kernel {kernel!r}; {suggest(kernel, KERNELS)}")
    policy = resolve(given.get("policy"))
    if "resolved" in given:
        policy = Policy(policy.rules, policy.contracts, given["resolved"]["name"])
    own = {"name": policy.name, "fingerprint": policy.fingerprint, "version": __version__}
    options = {"policy": policy.to_dict(), "kernel": kernel, "dump": dump and os.fspath(dump)}
    config.additional_config = {**extra, KEY: {**options, "resolved": own}}
    return Settings(policy, kernel, dump)

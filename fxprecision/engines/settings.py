"""The options that a serving engine's user gives the plugin."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from fxprecision import __version__
from fxprecision.errors import PolicyError, suggest
from fxprecision.ir.spec import KERNELS
from fxprecision.policy.model import Policy, resolve

_OPTIONS = ("policy", "kernel", "dump")


class Settings(NamedTuple):
    policy: Policy
    kernel: str
    dump: str | None

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> "Settings":
        """Read the user's options, or the result of `resolved`. Raises `PolicyError`."""
        for key in given.keys() - {*_OPTIONS, "resolved"}:
            raise PolicyError(f"unknown fxprecision option {key!r}; {suggest(key, _OPTIONS)}")
        kernel = given.get("kernel", "auto")
        if kernel not in KERNELS:
            raise PolicyError(f"unknown kernel {kernel!r}; {suggest(kernel, KERNELS)}")
        policy = resolve(given.get("policy"))
        if "resolved" in given:
            policy = Policy(policy.rules, policy.contracts, given["resolved"]["name"])
        dump = given.get("dump") or os.environ.get("FXPRECISION_DUMP")
        return cls(policy, kernel, dump and os.fspath(dump))

    def resolved(self) -> dict[str, Any]:
        """Return options that mean the same on a worker which lacks the policy's file."""
        policy = self.policy
        own = {"name": policy.name, "fingerprint": policy.fingerprint, "version": __version__}
        return {
            "policy": policy.to_dict(),
            "kernel": self.kernel,
            "dump": self.dump,
            "resolved": own,
        }

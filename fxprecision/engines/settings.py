"""The options that a serving engine's user gives the plugin."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from fxprecision import __version__
from fxprecision.aliases import Json
from fxprecision.errors import PolicyError, suggest
from fxprecision.ir.spec import KERNELS
from fxprecision.policy.model import ROLES, Policy, body_rules, resolve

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

    def under(self, engine: str, invariant: bool, switch: str) -> "Settings":
        """Fit the policy to an engine whose own batch-invariant mode, `switch`, is on or off.

        That mode is never undone: it makes every site's rule batch-invariant. Only it can serve a
        rule for the body.
        """
        policy, body = self.policy, body_rules(self.policy)
        if any(rule.compute_dtype == "float64" for rule in body):
            raise PolicyError(f"{policy!r} asks for a body in float64, which {engine} cannot run")
        if body and not invariant:
            raise PolicyError(
                f"{policy!r} has a rule for the body, but {engine} runs that on its own kernels. "
                f"On a GPU, set {switch}, and {engine} will agree with itself in any batch. Or use "
                "the preset 'reproducible', which covers the sites"
            )
        if not invariant:
            return self
        rules = [
            dataclasses.replace(rule, batch_invariant=True) if rule.role in ROLES else rule
            for rule in policy.rules
        ]
        return self._replace(policy=Policy(tuple(rules), policy.contracts, policy.name))

    def resolved(self) -> Json:
        """Return options that mean the same on a worker which lacks the policy's file."""
        policy = self.policy
        own = {"name": policy.name, "fingerprint": policy.fingerprint, "version": __version__}
        return {
            "policy": policy.to_dict(),
            "kernel": self.kernel,
            "dump": self.dump,
            "resolved": own,
        }

"""What has been done to a model: what `apply` has left on it, and what compiling has found in it.

The compiler and the tracer need to know that, and `apply` is built on them. So the lookups are
here, below all three.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import nn

from fxprecision._torch import nn_modules
from fxprecision.policy.model import Policy
from fxprecision.report.sites import Finding, Site

if TYPE_CHECKING:
    from fxprecision.binding.plan.flash_attention import Switch
    from fxprecision.binding.plan.ranks import Cuts
    from fxprecision.binding.runtime.sites import BoundSite
    from fxprecision.binding.runtime.wrapper import Binding

ATTRIBUTE = "_fxprecision_binding"


class _Thread(threading.local):
    unbound = False


thread = _Thread()


def bindings_in(model: nn.Module) -> list[tuple[nn.Module, "Binding"]]:
    """Return each module of `model` that has an active binding, with that binding."""
    found = [(module, vars(module).get(ATTRIBUTE)) for module in model.modules()]
    return [(module, binding) for module, binding in found if binding and binding.active]


def sites_in(model: nn.Module) -> list["BoundSite"]:
    """Return each bound site once."""
    return list({id(s): s for _, binding in bindings_in(model) for s in binding.sites}.values())


def weights_in(model: nn.Module) -> dict[int, "BoundSite"]:
    """Return each bound site by the id of its weight, those without a rule too."""
    return {
        id(nn_modules.own_tensor(*owner)): site
        for module, binding in bindings_in(model)
        for i, site in enumerate(binding.sites)
        if (owner := binding.owners(module, i)[0]) is not None
    }


def policy_of(model: nn.Module) -> Policy | None:
    return next((binding.policy for _, binding in bindings_in(model)), None)


@contextlib.contextmanager
def unbound() -> Iterator[None]:
    """Let this thread's eager code run as it is written, for the length of a block."""
    before, thread.unbound = thread.unbound, True
    try:
        yield
    finally:
        thread.unbound = before


@dataclass
class CompileState:
    """It is kept beside the model and not on it, so that compiling leaves the model as it was."""

    policy: Policy | None = None  # the last that it was compiled with
    sites: dict[str, Site] = field(default_factory=dict)  # those found in its graphs, by weight
    read: set[str] = field(default_factory=set)  # the weights that any of its graphs has read
    dismissed: set[str] = field(default_factory=set)  # weights under `annotate(None)`
    met: set[str] = field(default_factory=set)  # the calls of contracts, in its graphs
    told: set[str] = field(default_factory=set)  # warnings that are given once
    body_findings: list[Finding] = field(default_factory=list)  # of its graphs
    attention: list["Switch"] = field(default_factory=list)  # what `apply` has changed in configs
    cuts: "Cuts" = field(default_factory=list)  # the weights that it has sharded another way


_entries: weakref.WeakKeyDictionary[nn.Module, CompileState] = weakref.WeakKeyDictionary()


def state_of(model: nn.Module) -> CompileState:
    return _entries.setdefault(model, CompileState())


def states_in(model: nn.Module) -> list[tuple[str, CompileState]]:
    """Return the entries of the model and of its parts, each with the prefix of its names."""
    named = [(path, module) for path, module in model.named_modules() if module in _entries]
    return [(f"{path}." * bool(path), _entries[module]) for path, module in named]

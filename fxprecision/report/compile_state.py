"""What has been done to each model, written by the compiler and by `apply`, and read by `watch`.

It is kept beside the model and not on it, so that compiling leaves the model as it was.
"""

import weakref
from dataclasses import dataclass, field

from torch import nn

from fxprecision.policy.model import Policy
from fxprecision.report.body import Finding
from fxprecision.report.sites import Site


@dataclass
class CompileState:
    policy: Policy | None = None  # the last that it was compiled with
    sites: dict[str, Site] = field(default_factory=dict)  # those found in its graphs, by weight
    read: set[str] = field(default_factory=set)  # the weights that any of its graphs has read
    dismissed: set[str] = field(default_factory=set)  # weights under `annotate(None)`
    met: set[str] = field(default_factory=set)  # the calls of contracts, in its graphs
    told: set[str] = field(default_factory=set)  # warnings that are given once
    body_findings: list[Finding] = field(default_factory=list)  # of its graphs


_entries: weakref.WeakKeyDictionary[nn.Module, CompileState] = weakref.WeakKeyDictionary()


def entry_of(model: nn.Module) -> CompileState:
    return _entries.setdefault(model, CompileState())


def entries_in(model: nn.Module) -> list[tuple[str, CompileState]]:
    """Return the entries of the model and of its parts, each with the prefix of its names."""
    named = [(path, module) for path, module in model.named_modules() if module in _entries]
    return [(f"{path}." * bool(path), _entries[module]) for path, module in named]

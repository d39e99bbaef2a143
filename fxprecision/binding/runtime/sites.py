"""A bound model's sites, and finding their tensors in the model."""

import warnings
from dataclasses import dataclass, field
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from fxprecision import serialization, torch_private
from fxprecision.binding.runtime.metadata import Choice, SiteMetadata
from fxprecision.errors import PrecisionWarning
from fxprecision.ir import dtypes
from fxprecision.policy.model import Policy, Rule
from fxprecision.report.sites import Site
from fxprecision.semantics.region import Recipe

if TYPE_CHECKING:
    from fxprecision.replay.state import ReplayState

Path = tuple[str, ...]  # from a module down to a tensor
Owner = tuple[nn.Module, str]


@serialization.stored
@dataclass(eq=False)
class BoundSite:
    """One site of a bound model. It refers to no module, so it keeps none alive.

    Attributes:
        recipes: The rule, resolved for each `recipe_key`. Empty for a site that is left as it is.
        site: What reports show of it.
        choice: How a router chooses, or why that cannot be replayed. None for a head.
        runs: The place of each of its turns, in the order in which the model's sites run.
        serves_a_trainer: Whether the trainer's own GEMM on its weight is ours to replace.
        stays_wide: Whether it is an fp32 router in a 16-bit model, which a cast must not round.
    """

    name: str
    policy: Policy
    rule: Rule | None
    facts: SiteMetadata = field(default_factory=SiteMetadata)
    recipes: dict[str, Recipe] = field(default_factory=dict)
    site: Site | None = None
    choice: Choice | str | None = None
    runs: tuple[int, ...] = ()
    serves_a_trainer: bool = False
    stays_wide: bool = False
    # The rest is the state of a running model, and is not stored.
    # While it is recorded or replayed: the key of its `replay.calls.Router`, and the model's state.
    key: Tensor | None = field(default=None, init=False)
    steering: "ReplayState | None" = field(default=None, init=False)
    # Whether those two have been put back for a checkpoint's recomputation.
    repeats: bool = field(default=False, init=False)
    seen: int = field(default=0, init=False)  # its rows in the present call, if it `runs_in_parts`
    # The forward that `gemm_only` has last looked at, and the spec if that may take the fast path.
    checked: tuple[CodeType | None, str | None] = field(default=(None, None), init=False)
    warned: frozenset[str] = field(default=frozenset(), init=False)

    def runs_in_parts(self) -> bool:
        """Whether one call of the model may run this router several times."""
        return len(self.runs) > 1 or any("," in order for order in self.choice.orders)  # type: ignore[union-attr]

    def warn(self, reason: str) -> None:
        """Tell the user, once, that this site has left the policy."""
        if torch.compiler.is_compiling():
            _warn(self.name, reason)
        elif reason not in self.warned:
            self.warned |= {reason}
            _warn(self.name, reason)


@torch_private.constant
def _warn(name: str, reason: str) -> None:
    message = f"fxprecision: {name} is not under the policy: {reason}"
    warnings.warn(message, PrecisionWarning, stacklevel=2)


class Place(NamedTuple):
    """Where a site's tensors are, for the length of one call. FSDP swaps them even within it."""

    site: BoundSite
    owner: Owner
    bias_owner: Owner | None

    def weight(self) -> Any:
        return stored_weight(self.owner)

    def bias(self) -> Any:
        owner = self.bias_owner
        return None if owner is None else torch_private.own_tensor(owner[0], owner[1])


def owner_at(module: Any, path: Path | None) -> Owner | None:
    """Follow `path`, also past an adapter or a checkpoint wrapper that has been put around it."""
    if path is None:
        return None
    for name in path[:-1]:
        child = torch_private.child_of(module, name)
        module = getattr(module, name, None) if child is None else child
        if not isinstance(module, nn.Module):
            return None
    return module, path[-1]


def _parametrization(owner: Owner) -> nn.Module | None:
    every = torch_private.child_of(owner[0], "parametrizations")
    return None if every is None else torch_private.child_of(every, owner[1])


def stored_weight(owner: Owner) -> Any:
    """Return a weight, or the one tensor that a parametrization makes it from; else None."""
    maker = _parametrization(owner)
    if maker is None:
        return torch_private.own_tensor(owner[0], owner[1])
    return torch_private.own_tensor(maker, "original")


def lost_weight(site: BoundSite, owner: Owner | None) -> str | None:
    """Return why a site's weight can no longer be followed to its GEMM, if it cannot.

    peft's LoRA on a router parametrizes the weight anew in each call. The example run has then
    seen it being derived, and the scope follows that.
    """
    if owner is not None and _parametrization(owner) is not None:
        followed = site.facts.derivations and stored_weight(owner) is not None
        return None if followed else "its weight has been parametrized"
    if owner is None or not isinstance(stored_weight(owner), Tensor):
        return "its module has been replaced by one without it"
    return None


def recipe_key(weight: torch.dtype, result: torch.dtype) -> str:
    return dtypes.name(weight) + dtypes.name(result)

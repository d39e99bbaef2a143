"""A bound model's sites, and finding their tensors in the model."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxprecision import torch_private
from fxprecision.binding import migrations
from fxprecision.binding.facts import Choice, Facts
from fxprecision.errors import PrecisionWarning
from fxprecision.ir import dtypes
from fxprecision.policy.model import Policy, Rule
from fxprecision.report.sites import Site
from fxprecision.semantics.region import Recipe

Path = tuple[str, ...]  # from a module down to a tensor
Owner = tuple[nn.Module, str]


class BoundSite:
    """One site of a bound model. It refers to no module, so it keeps none alive.

    Attributes:
        recipes: The rule, resolved for each `recipe_key`. Empty for a site that is left as it is.
        site: What reports show of it.
        choice: How a router chooses, or why that cannot be replayed. None for a head.
        runs: The place of each of its turns, in the order in which the model's sites run.
        serves_a_trainer: Whether the trainer's own GEMM on its weight is ours to replace.
        stays_wide: Whether it is an fp32 router in a 16-bit model, which a cast must not round.
        owners: Only in a pickle of 0.1.0: where its weight and selection bias are kept.
    """

    site: Site | None = None
    runs: tuple[int, ...] = ()
    serves_a_trainer = stays_wide = False
    owners: tuple[Owner | None, Owner | None]
    # These are not pickled.
    key: Tensor | None = None  # of its `replay.calls.Router`, while it is recorded or replayed
    steering: Any = None  # the model's `replay.steering.Steering`, for as long
    repeats = False  # whether those two have been put back for a checkpoint's recomputation
    seen = 0  # its rows so far in the present call, if it `runs_in_parts`
    checked: tuple[Any, str | None] = (None, None)  # `gemm_only`'s last verdict on a forward
    warned: frozenset[str] = frozenset()

    def __init__(self, name: str, policy: Policy, rule: Rule | None) -> None:
        self.name, self.policy, self.rule, self.facts = name, policy, rule, Facts()
        self.recipes: dict[str, Recipe] = {}
        self.choice: Choice | str | None = None

    def __getstate__(self) -> dict[str, Any]:
        passing = ("key", "steering", "repeats", "seen", "checked", "warned")
        return {k: v for k, v in vars(self).items() if k not in passing}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.of_site(state))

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

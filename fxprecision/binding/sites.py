"""What a bound model knows of each site. All of it was decided from the recorded run."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxprecision import torch_private
from fxprecision.errors import PrecisionWarning
from fxprecision.ir import dtypes
from fxprecision.policy.model import Policy, Rule
from fxprecision.report.sites import Site
from fxprecision.semantics.region import Recipe

Path = tuple[str, ...]  # from a module down to a tensor
Home = tuple[nn.Module, str]


class Choice(NamedTuple):
    """How a router picks its experts, for recording and replay."""

    experts: int
    top_k: int
    # For each line's selections in turn: the first slot that it fills and how many, or None.
    selections: dict[str, tuple[tuple[int, int] | None, ...]]
    lifts_mask: bool = False  # whether mixing weights are read from under the mask on groups
    unsorts: bool = False  # whether the last selection indexes the results of whole sorts


class BoundSite:
    """One site of a bound model. It refers to no module, so it keeps none alive.

    The defaults on the class serve pickles of 0.1.0, whose sites have `home` and `bias_home`.
    """

    site: Site | None = None
    hidden: int | None = None
    in_float64 = False  # whether the model itself multiplies in float64
    derivations: frozenset[str] = frozenset()  # the calls that made the GEMM's operand of it
    widens_input = True  # whether the model upcasts x for this GEMM
    # For each line that names a dtype, whether its calls took that from a site's values.
    asks: dict[str, tuple[bool, ...]] | None = None
    reads_dtype = False
    draws_noise = False  # whether `randn_like` or `rand_like` takes its dtype from the region
    # The input dtype, if any, at which the model's own code after the GEMM does as the rule would.
    needs_only_its_gemm: torch.dtype | None = None
    serves_a_trainer = False  # whether the trainer's own GEMM on its weight is ours to replace
    choice: Choice | str | None = "it was bound by fxprecision 0.1.0; call apply again"
    runs: tuple[int, ...] = ()  # its places in the order of the model's sites
    key: Tensor | None = None  # of its tape, while its choice is recorded or replayed
    tape: Any = None  # the last one, which a late backward pass may still need
    warned: frozenset[str] = frozenset()
    home: Home
    bias_home: Home | None

    def __init__(self, name: str, policy: Policy, rule: Rule | None) -> None:
        self.name, self.policy, self.rule = name, policy, rule
        self.recipes: dict[str, Recipe] = {}  # empty for a site that is left as it is
        self.widens_weight = False  # whether the model upcasts the weight, for this GEMM alone
        self.weights_follow_logits = False  # whether mixing weights take the logits' dtype
        self.unpacks = False  # whether the region iterates over a tensor

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("key", "tape", "warned")}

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
    home: Home
    bias_home: Home | None

    def weight(self) -> Any:
        return torch_private.own_tensor(self.home[0], self.home[1])

    def bias(self) -> Any:
        home = self.bias_home
        return None if home is None else torch_private.own_tensor(home[0], home[1])


def home_at(module: Any, path: Path | None) -> Home | None:
    """Follow `path`, also past an adapter or a checkpoint wrapper that has been put around it."""
    if path is None:
        return None
    for name in path[:-1]:
        child = torch_private.child_of(module, name)
        module = getattr(module, name, None) if child is None else child
        if not isinstance(module, nn.Module):
            return None
    return module, path[-1]


def recipe_key(weight: torch.dtype, result: torch.dtype) -> str:
    return dtypes.name(weight) + dtypes.name(result)

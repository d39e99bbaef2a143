"""A bound model's sites: what the example run showed of each, and where its tensors are now.

A later call is matched to a recorded one by its name, its operands and its turn among like calls
since the site's GEMM. So nothing here depends on the model's source file.
"""

from dataclasses import dataclass, field
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from fxprecision import serialization
from fxprecision._torch import dynamo_hints, nn_modules
from fxprecision.errors import warn
from fxprecision.ir import dtypes
from fxprecision.ir.steps import Steps
from fxprecision.policy.model import Policy, Rule
from fxprecision.report.sites import Site
from fxprecision.semantics import calls
from fxprecision.semantics.calls import Call
from fxprecision.semantics.orders import BY_SEQUENCE
from fxprecision.semantics.region import Recipe

if TYPE_CHECKING:
    from fxprecision.replay.state import ReplayState


@serialization.stored
class SiteMetadata(NamedTuple):
    """How the model's code treats one site."""

    hidden: int | None = None  # the length of the axis that the GEMM sums over
    in_float64: bool = False  # whether the model itself multiplies in float64
    derivations: frozenset[str] = frozenset()  # the calls between the weight and the GEMM
    widens_input: bool = True  # whether the model upcasts x for this GEMM
    widens_weight: bool = False  # and the weight, for this GEMM alone
    unpacks: bool = False  # whether the region iterates over a tensor
    # If the model reads `.dtype` of the site's values: for each `dtype_key`, whether its calls, in
    # turn, were given that dtype. Under the policy they must still get the one that they had.
    dtype_arguments: dict[str, tuple[bool, ...]] | None = None
    weights_follow_logits: bool = False  # whether the top-k weights are cast to that dtype
    # For `runtime.gemm_only`: the weight's name and dtype, and the digest of its module's forward.
    gemm_only: tuple[str, torch.dtype, str] | None = None
    head_steps: Steps = ()  # the scales and softcap after a head's GEMM, as the model writes them


def dtype_key(name: str, phase: int | None, as_the_logits: bool | None) -> str:
    """Describe a call that names a dtype.

    Args:
        name: The call's name.
        phase: How far along the site's region its first operand is, if it is in the region.
        as_the_logits: Whether the unmodified model gives that operand the dtype of the logits.
            None if it is no tensor.
    """
    return f"{name} {phase} {as_the_logits}"


@serialization.stored
class Selection(NamedTuple):
    """A router's top-k, max or sort calls of one kind: `count` of `width` along the last axis.

    Both are 0 along another axis, and None stands for any size.
    """

    name: str
    width: int | None
    count: int | None  # type: ignore[assignment]
    # For each call in turn: the first slot of the choice that it fills and how many, or None.
    turns: tuple[tuple[int, int] | None, ...]


def selection_sizes(
    call: Call, source: Tensor, result: Tensor | tuple[Tensor, Tensor]
) -> tuple[int, int]:
    """Return the `Selection.width` and `count` of a call on `source`."""
    if source.dim() == 0 or not calls.along_last(call, source.dim()):
        return 0, 0
    ids = result if isinstance(result, torch.Tensor) else result[1]
    return source.shape[-1], ids.shape[-1] if ids.dim() == source.dim() else 1


@serialization.stored
class Choice(NamedTuple):
    """How a router picks its experts, for recording and replay."""

    experts: int
    top_k: int
    selections: tuple[Selection, ...]
    lifts_mask: bool = False  # whether top-k weights are read from under the mask on groups
    unsorts: bool = False  # whether the last selection indexes the results of whole sorts
    # Those of `semantics.orders` that fit its rows.
    orders: tuple[str, ...] = (BY_SEQUENCE,)


@serialization.stored
class TokenInput(NamedTuple):
    """How a module that a router runs in takes its tokens, for when it is called on its own."""

    batch_axis: int = 0  # of its first tensor, or `orders.UNKNOWN`
    parameters: tuple[str, ...] | None = None  # of its forward, if a KV cache may be among them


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
    replay_state: "ReplayState | None" = field(default=None, init=False)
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


@dynamo_hints.constant
def _warn(name: str, reason: str) -> None:
    warn(f"{name} is not under the policy: {reason}")


class Place(NamedTuple):
    """Where a site's tensors are, for the length of one call. FSDP swaps them even within it."""

    site: BoundSite
    owner: Owner
    bias_owner: Owner | None

    def weight(self) -> Tensor | None:
        return stored_weight(self.owner)

    def bias(self) -> Tensor | None:
        owner = self.bias_owner
        return None if owner is None else nn_modules.own_tensor(owner[0], owner[1])


def owner_at(module: Any, path: Path | None) -> Owner | None:
    """Follow `path`, also past an adapter or a checkpoint wrapper that has been put around it."""
    if path is None:
        return None
    for name in path[:-1]:
        child = nn_modules.child_of(module, name)
        module = getattr(module, name, None) if child is None else child
        if not isinstance(module, nn.Module):
            return None
    return module, path[-1]


def _parametrization(owner: Owner) -> nn.Module | None:
    every = nn_modules.child_of(owner[0], "parametrizations")
    return None if every is None else nn_modules.child_of(every, owner[1])


def stored_weight(owner: Owner) -> Tensor | None:
    """Return a weight, or the one tensor that a parametrization makes it from; else None."""
    maker = _parametrization(owner)
    if maker is None:
        return nn_modules.own_tensor(owner[0], owner[1])
    return nn_modules.own_tensor(maker, "original")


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

"""What the example run showed of a site, in the form in which a bound model uses it.

A later call is matched to a recorded one by its name, its operands and its turn among like calls
since the site's GEMM. So nothing here depends on the model's source file.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxprecision import serialization
from fxprecision.ir.steps import Steps
from fxprecision.semantics import calls
from fxprecision.semantics.calls import Call
from fxprecision.semantics.orders import BY_SEQUENCE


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


def selection_sizes(call: Call, source: Tensor, result: Any) -> tuple[int, int]:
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

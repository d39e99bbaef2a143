"""Carrying a policy into the model's code that a backward pass runs.

A checkpoint runs its function again, and an `autograd.Function` runs its `backward`, long after
the `forward` that had the policy on. So sites, body and replay each wrap that later call.
"""

import functools
from collections.abc import Callable

from fxprecision import torch_private

Around = functools.partial[object]  # is called with the later call's function and its arguments


def carry(block: object, owner: object, make: Callable[[], Around]) -> Around:
    """Have `make()` run around a block's later call, once for each `owner`, and return it.

    `block` is one of `torch_private.recomputers`.
    """
    known: dict[object, Around] = vars(block).setdefault("_fxprecision_carried", {})
    if owner not in known:
        known[owner] = make()
        torch_private.around_repeat(block, known[owner])
    return known[owner]


def is_ours(block: object) -> bool:
    """Whether it is the node of one of our ops, whose backward pass needs no policy."""
    return type(block).__name__.startswith("FxPrecision")

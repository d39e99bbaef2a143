"""The orders in which a router can meet the tokens of a batch. Dynamo traces `first_tensor`."""

import math

import torch
from torch import Tensor

from fxprecision._torch import dispatcher
from fxprecision.aliases import Args, Kwargs

BATCH_FIRST, TOKENS_FIRST = WHOLE = ("batch first", "tokens first")
# In chunks: of the flattened rows, or along the second axis.
ORDERS = (*WHOLE, *(f"{order}, {cut}" for order in WHOLE for cut in ("in runs", "in columns")))
BY_SEQUENCE = "by sequence"  # batch first, with the router's own number of rows for each sequence
CACHES = ("past_key_values", "cache")  # the arguments by which a model takes a KV cache
UNKNOWN = -1  # in place of an axis or a position


def first_tensor(args: Args, kwargs: Kwargs) -> Tensor | None:
    """Return the argument that holds a call's tokens."""
    named = [kwargs.get(name) for name in ("input_ids", "inputs_embeds", "hidden_states")]
    for value in (*named, *args, *kwargs.values()):
        nested = isinstance(value, (dict, list, tuple))
        for leaf in dispatcher.tree_leaves(value) if nested else [value]:
            if isinstance(leaf, Tensor) and leaf.dim() > 0:
                return leaf
    return None


def token_axes(tokens: Tensor) -> tuple[int, ...]:
    """Return the sizes of the axes that count tokens, in ids or in hidden states."""
    return tuple(tokens.shape[:-1] if tokens.is_floating_point() else tokens.shape[:2])


def sizes(axes: tuple[int, ...], batch_axis: int) -> tuple[int, int]:
    """Return the sequences and their length, for `token_axes`. One axis is one sequence."""
    if len(axes) < 2:
        return 1, math.prod(axes)
    return axes[batch_axis], math.prod(axes[:batch_axis] + axes[batch_axis + 1 :])


def numbers(
    order: str, batch: int, tokens: int, first: int, count: int, device: torch.device
) -> Tensor | None:
    """Return `sequence * tokens + position` for `count` rows, after the `first` that came before.

    Returns None if no call in that order has those rows.
    """
    grid = torch.arange(batch * tokens, device=device).view(batch, tokens)
    grid = grid.T if order.startswith(TOKENS_FIRST) else grid
    if first + count > grid.numel() or ("," not in order and count != grid.numel()):
        return None
    if not order.endswith("in columns") or not count:
        return grid.flatten()[first : first + count]
    height = len(grid)
    fits = first % height == count % height == 0
    return grid[:, first // height : (first + count) // height].flatten() if fits else None

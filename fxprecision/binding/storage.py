"""Storing site weights in the dtype that their rule names, and changing them back."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from fxprecision.errors import PolicyError, PrecisionWarning
from fxprecision.ir import dtypes
from fxprecision.ops import sharded
from fxprecision.passes.context import Context
from fxprecision.passes.graph import nodes
from fxprecision.tracing.checkpoints import Unrounded


class Conversion(NamedTuple):
    weight: Tensor
    dtype: torch.dtype  # what it was
    lost: Tensor | None  # the old values, on the CPU, if converting rounded them


def convert(contexts: list[Context], stored: list[Unrounded]) -> list[Conversion]:
    """Convert every weight whose rule has a `weight_dtype`: all of them, or on any error none.

    One that loading has rounded gets its `stored` values back.
    """
    wanted: dict[int, tuple[Tensor, torch.dtype]] = {}
    for context, found in ((c, found) for c in contexts for found in c.found):
        weight = context.stored(found.leaf)
        if found.site.status != "applied" or found.rule is None or weight is None:
            continue
        dtype = dtypes.BY_NAME.get(found.rule.weight_dtype, weight.dtype)
        if dtype == weight.dtype:
            continue
        refusal = f"cannot store {found.site.weight} as {dtypes.name(dtype)}"
        others = [owner.name for owner in context.view.owners(found.leaf)[1:]]
        reads = nodes.downstream(found.leaf, nodes.is_cast)
        if others or any(nodes.call_of(node).name == "embedding" for node in reads):
            raise PolicyError(
                f"{refusal}: it is tied to {others[0] if others else 'the embedding'}, and "
                "converting would break the tie; leave convert_weights off"
            )
        if sharded.is_sharded(weight):
            raise PolicyError(f"{refusal}: it is sharded; convert it before sharding")
        wanted[id(weight)] = weight, dtype
    prepared, sources = [], {id(each.weight): each.values for each in stored if each.fits_rule}
    for weight, dtype in wanted.values():
        lost = None if dtypes.fits(weight, dtype) else weight.detach().to("cpu", copy=True)
        values = sources.get(id(weight), weight).detach().to(weight.device, dtype)
        prepared.append((Conversion(weight, weight.dtype, lost), values))
    for conversion, values in prepared:
        _store(conversion.weight, values)
    return [conversion for conversion, _ in prepared]


def restore(conversions: list[Conversion]) -> None:
    """Go back to the old dtypes, and to the old values unless they have been trained since."""
    for weight, dtype, lost in conversions:
        values = weight.detach()
        if lost is not None and torch.equal(lost.to(values.dtype), values.cpu()):
            values = lost.to(values.device)
        if not dtypes.fits(values, dtype):
            message = f"fxprecision: remove() rounds trained weights back to {dtypes.name(dtype)}"
            warnings.warn(message, PrecisionWarning, stacklevel=4)
        _store(weight, values.to(dtype))


def _store(weight: Tensor, values: Tensor) -> None:
    grad, weight.grad = weight.grad, None
    weight.data = values
    if grad is not None:
        weight.grad = grad.to(values.dtype)

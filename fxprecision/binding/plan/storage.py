"""Changing how a model stores its tensors, and changing that back."""

from typing import NamedTuple

import torch
from torch import Tensor

from fxprecision.errors import PolicyError, warn
from fxprecision.ir import dtypes
from fxprecision.ops import sharded
from fxprecision.passes.context import Context
from fxprecision.passes.graph import nodes
from fxprecision.tracing.rounded import Rounded


class Conversion(NamedTuple):
    weight: Tensor
    dtype: torch.dtype  # what it was
    lost: Tensor | None = None  # the old values, on the CPU, if converting rounded them
    restored: Rounded | None = None
    was: torch.dtype | None = None  # for one that is restored: the 16-bit dtype that rounded it


def unround(found: list[Rounded]) -> list[Conversion]:
    """Give each tensor its fp32 values back, unless it has changed meanwhile."""
    conversions = []
    for each in found:
        own, old = each.tensor, each.tensor.detach().cpu()
        for half in dtypes.HALVES:
            if torch.equal(each.values.to(half).to(old.dtype), old):
                conversions.append(Conversion(own, own.dtype, None, each, half))
                wide = torch.promote_types(own.dtype, torch.float32)
                _store(own, each.values.to(own.device, wide, copy=True))
                break
    return conversions


def convert(contexts: list[Context]) -> list[Conversion]:
    """Convert every weight whose rule has a `weight_dtype`: all of them, or on any error none."""
    wanted: dict[int, tuple[Tensor, torch.dtype]] = {}
    for context, found in ((c, found) for c in contexts for found in c.found):
        weight = context.kept(found.leaf)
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
    prepared = []
    for weight, dtype in wanted.values():
        lost = None if dtypes.fits(weight, dtype) else weight.detach().to("cpu", copy=True)
        values = weight.detach().to(dtype)
        prepared.append((Conversion(weight, weight.dtype, lost), values))
    for conversion, values in prepared:
        _store(conversion.weight, values)
    return [conversion for conversion, _ in prepared]


def restore(conversions: list[Conversion]) -> None:
    """Go back to the old dtypes, and to the old values unless they have been trained since."""
    for weight, dtype, lost, restored, was in reversed(conversions):
        values = weight.detach()
        if restored is not None and torch.equal(restored.values.to(values.dtype), values.cpu()):
            values = values.to(was)
        if lost is not None and torch.equal(lost.to(values.dtype), values.cpu()):
            values = lost.to(values.device)
        if not dtypes.fits(values, dtype):
            warn(f"remove() rounds trained weights back to {dtypes.name(dtype)}", 4)
        _store(weight, values.to(dtype))


def _store(weight: Tensor, values: Tensor) -> None:
    grad, weight.grad = weight.grad, None
    weight.data = values
    if grad is not None:
        weight.grad = grad.to(values.dtype)

"""Telling an engine which experts a hosted model's routers choose.

It takes the place of a recording in `ops.replay_ops`, but reads nothing on the host, so a CUDA
graph can hold it.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fxprecision.engines.hosted.model import Hosted
from fxprecision.errors import CoverageError
from fxprecision.ops import served
from fxprecision.ops.replay_ops import key_for
from fxprecision.replay import given
from fxprecision.replay.state import routers_of


class Choices(nn.Module):
    """One router's.

    Attributes:
        layer_id: The number of its layer.
        capture_fn: The engine sets this, and it gets each step's ids as [tokens, top_k].
    """

    call = None  # of a `ReplayState`, which this stands for too

    def __init__(self, layer_id: int, top_k: int) -> None:
        super().__init__()
        self.layer_id, self._top_k, self._parts = layer_id, top_k, dict[int, Tensor]()
        self.capture_fn: Callable[[Tensor], None] | None = None

    def given(self, call: None, offset: int, count: int, device: torch.device) -> Tensor:
        return torch.full((count, self._top_k), -1, dtype=torch.int64, device=device)

    def note(self, call: None, offset: int, ids: Tensor, slot: int) -> None:
        """A router may choose its experts one at a time."""
        self._parts[slot] = ids
        if sum(part.shape[1] for part in self._parts.values()) == self._top_k:
            parts, self._parts = [self._parts[at] for at in sorted(self._parts)], {}
            if self.capture_fn is not None and served.thread.serving:
                self.capture_fn(torch.cat(parts, 1) if parts[1:] else ids)


def follow(hosted: Hosted) -> list[Choices]:
    """Raises `CoverageError` unless each layer has at most one router, which runs once."""
    try:
        sites, columns = routers_of(hosted.model)
    except ValueError as error:
        raise CoverageError(str(error)) from error
    count, layers = given.layers_of(hosted.model, columns)
    if count != len(hosted.blocks()) or any(site.runs_in_parts() for site in sites):
        raise CoverageError("routed experts need at most one router in each layer, which runs once")
    found = [Choices(at, column.top_k) for at, column in zip(layers, columns, strict=True)]
    for site, choices in zip(sites, found, strict=True):
        site.key, site.replay_state = key_for(choices), choices  # type: ignore[assignment]
    return found

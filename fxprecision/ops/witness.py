"""Seeing which sites really ran, from inside the ops: compiled code cannot hide or fake this."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor


class Sighting(NamedTuple):
    address: int
    shape: tuple[int, ...]
    spec: str


watchers: list[list[Sighting]] = []
graph_listeners: list[Callable[[Tensor, str], None]] = []


def note(weight: Tensor, spec: str) -> None:
    for seen in watchers:
        seen.append(Sighting(weight.data_ptr(), tuple(weight.shape), spec))


@contextlib.contextmanager
def watch() -> Iterator[list[Sighting]]:
    seen: list[Sighting] = []
    watchers.append(seen)
    try:
        yield seen
    finally:
        watchers[:] = [other for other in watchers if other is not seen]


@contextlib.contextmanager
def of_cuda_graphs(listener: Callable[[Tensor, str], None]) -> Iterator[None]:
    """Call `listener` with the weight and spec of each site in a CUDA graph as it is replayed."""
    graph_listeners.append(listener)
    try:
        yield
    finally:
        graph_listeners.remove(listener)

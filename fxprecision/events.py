"""What has really run, told by the code that runs it, to `watch`, the backend and the benchmarks.

Listeners hear every thread, since a backward pass on a GPU has its own.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from torch import Tensor

if TYPE_CHECKING:
    from fxprecision.binding.runtime.body_parts import BodyState
    from fxprecision.report.sites import Finding

Event = TypeVar("Event")


class Channel(list[Callable[[Event], object]]):
    """The listeners to one kind of event. It is a list, so `if channel:` costs a call nothing."""

    def emit(self, event: Event) -> None:
        for listener in self:
            listener(event)

    @contextlib.contextmanager
    def heard_by(self, listener: Callable[[Event], object]) -> Iterator[None]:
        self.append(listener)
        try:
            yield
        finally:
            self.remove(listener)

    @contextlib.contextmanager
    def collected(self) -> Iterator[list[Event]]:
        found: list[Event] = []
        with self.heard_by(found.append):
            yield found


class OpCall(NamedTuple):
    """One of our ops has run on a weight. Compiled code can neither hide nor fake this."""

    address: int
    shape: tuple[int, ...]
    spec: str


class KernelCall(NamedTuple):
    """One call, and the kernel that ran it. `fallback` says why that is not the one intended."""

    tail: str
    kernel: str
    fallback: str | None
    thread: int


op_calls: Channel[OpCall] = Channel()
kernel_calls: Channel[KernelCall] = Channel()
# The weight and spec of each site in a CUDA graph, whose replay runs none of the ops' Python.
graphed_sites: Channel[tuple[Tensor, str]] = Channel()
# The name of a function that has been called under its contract.
contract_calls: Channel[str] = Channel()
# An op of a body that cannot be made invariant, each time that it runs eagerly.
body_findings: "Channel[tuple[BodyState, Finding]]" = Channel()


def note_op(weight: Tensor, spec: str) -> None:
    if op_calls:
        op_calls.emit(OpCall(weight.data_ptr(), tuple(weight.shape), spec))

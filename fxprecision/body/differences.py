"""Finding the first module and op at which two runs of a model give a token other bits.

The two runs have other shapes, and lay their tokens out in ways that cannot be known here. So each
row along a result's last axis gets a hash, and the question is whether every row of the smaller
run also occurs in the larger one, in the same module.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxprecision._torch import dispatcher
from fxprecision._torch.dispatcher import OpOverload
from fxprecision.aliases import Args, Kwargs
from fxprecision.body import custom_op, table
from fxprecision.body.safe_ops import Safe
from fxprecision.patching import around_each_forward
from fxprecision.semantics.names import plain_path

_INPUT, _OUTPUT = "its input", "its output"
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Difference(NamedTuple):
    module: str
    op: str
    call: int  # which of the smaller run's calls of the model shows it


class Event(NamedTuple):
    """The rows of one op's result, or of what a module takes or returns."""

    stack: tuple[str, ...]  # the paths of the running modules, outermost first
    op: str  # or `_INPUT` or `_OUTPUT`
    width: int
    hashes: Tensor

    def key(self) -> tuple[str, str, int]:
        """One linear layer is `mm` in one run and `bmm` in another, so all ops share a key."""
        return self.stack[-1], self.op if self.op in (_INPUT, _OUTPUT) else "", self.width


@functools.lru_cache(maxsize=64)
def _multipliers(width: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1 << 62, (width,), generator=generator, device="cpu").to(device) | 1


class _Tracer(dispatcher.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.events, self.stack = list[Event](), tuple[str, ...]()

    def __torch_dispatch__(self, op: OpOverload, types: object, args: Args, kwargs: Kwargs) -> Any:
        result, name = op(*args, **kwargs), dispatcher.op_name(op) or op.name()
        if name == "fxprecision::body":
            self.note(custom_op.decode(*args)[0].name().partition(".")[0], result)
        elif name.startswith("fxprecision::") or table.info_of(op).verdict is not Safe.MOVES:
            self.note(name, result)
        return result

    def enter(self, path: str, args: Args, kwargs: Kwargs) -> None:
        self.stack += (plain_path(path),)
        self.note(_INPUT, args[:1] or kwargs.get("hidden_states"))

    def leave(self, output: object) -> None:
        self.note(_OUTPUT, output)
        self.stack = self.stack[:-1]

    def note(self, op: str, values: object) -> None:
        leaves = [values] if isinstance(values, Tensor) else dispatcher.tree_leaves(values)
        first = next((v for v in leaves if isinstance(v, Tensor)), None)
        if first is None or not self.stack or dispatcher.is_wrapper(first):
            return
        with dispatcher.real_tensors(), dispatcher.no_function_modes():
            if first.is_floating_point() and first.dim() and first.numel() and not first.is_meta:
                width = first.shape[-1]
                bits = (first + 0).view(_INTEGERS[first.itemsize]).reshape(-1, width)  # -0 is 0
                by = _multipliers(width, first.device)
                parts = [(part * by).sum(1) for part in bits.split(max(1, (1 << 22) // width))]
                self.events.append(Event(self.stack, op, width, torch.cat(parts).cpu()))


@contextlib.contextmanager
def traced(model: nn.Module) -> Iterator[list[Event]]:
    """Collect the events of this thread's eager calls of `model`."""
    tracer = _Tracer()
    with around_each_forward(model, tracer.enter, tracer.leave), tracer:
        yield tracer.events


def first_difference(smaller: list[Event], larger: list[Event]) -> Difference | None:
    """Return the earliest place in the model at which a row of `smaller` is not in `larger`.

    A result that differs proves nothing yet: it may hold masked scores, or padding. It counts only
    if the output of every module around it differs too, up to the model's own.
    """
    known: defaultdict[tuple[str, str, int], set[int]] = defaultdict(set)
    for event in larger:
        known[event.key()].update(event.hashes.tolist())
    places = {key: place for place, key in enumerate(known)}
    suspects, found, calls = list[Event](), list[tuple[int, Difference]](), 0
    for event in smaller:
        if event.key() in known and not known[event.key()].issuperset(event.hashes.tolist()):
            suspects.append(event)
        elif event.key() in known and event.op == _OUTPUT:
            suspects = [each for each in suspects if each.stack[: len(event.stack)] != event.stack]
        if event.op == _OUTPUT and len(event.stack) == 1:
            for first in suspects[:1]:
                found.append((places[first.key()], Difference(first.stack[-1], first.op, calls)))
            suspects, calls = [], calls + 1
    return min(found, key=lambda each: each[0])[1] if found else None

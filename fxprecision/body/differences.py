"""Finding the first module and op at which two runs of a model give a token other bits.

The two runs have other shapes, and lay their tokens out in ways that cannot be known here. So each
row along a result's last axis gets a hash, and the question is whether every row of the smaller
run also occurs in the larger one, in the same module.
"""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxprecision import torch_private
from fxprecision.body import custom_op, table
from fxprecision.body.safe_ops import Safe
from fxprecision.semantics.names import without_wrappers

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


class _Tracer(torch_private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.events, self.stack = list[Event](), tuple[str, ...]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), torch_private.op_name(op) or op.name()
        if name == "fxprecision::body":
            self.note(custom_op.decode(*args)[0].name().partition(".")[0], result)
        elif name.startswith("fxprecision::") or table.entry_of(op).verdict is not Safe.MOVES:
            self.note(name, result)
        return result

    def note(self, op: str, values: Any) -> None:
        first = next((v for v in torch_private.tree_leaves(values) if isinstance(v, Tensor)), None)
        if first is None or not self.stack or torch_private.is_wrapper(first):
            return
        with torch_private.real_tensors(), torch_private.no_function_modes():
            if first.is_floating_point() and first.dim() and first.numel() and not first.is_meta:
                width = first.shape[-1]
                bits = (first + 0).view(_INTEGERS[first.itemsize]).reshape(-1, width)  # -0 is 0
                by = _multipliers(width, first.device)
                parts = [(part * by).sum(1) for part in bits.split(max(1, (1 << 22) // width))]
                self.events.append(Event(self.stack, op, width, torch.cat(parts).cpu()))


@contextlib.contextmanager
def traced(model: nn.Module) -> Iterator[list[Event]]:
    """Collect the events of this thread's eager calls of `model`."""
    tracer, thread = _Tracer(), threading.get_ident()

    def enter(path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == thread:
            tracer.stack += (path,)
            tracer.note(_INPUT, args[:1] or kwargs.get("hidden_states"))

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            tracer.note(_OUTPUT, output)
            tracer.stack = tracer.stack[:-1]

    with contextlib.ExitStack() as stack:
        for path, module in model.named_modules():
            if not isinstance(module, getattr(torch.jit, "ScriptModule", ())):
                hook = functools.partial(enter, without_wrappers(f"{path}.")[:-1])
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(leave))
        stack.enter_context(tracer)
        yield tracer.events


def first_difference(smaller: list[Event], larger: list[Event]) -> Difference | None:
    """Return the earliest place in the model at which a row of `smaller` is not in `larger`.

    A result that differs proves nothing yet: it may hold masked scores, or padding. It counts only
    if the output of every module around it differs too, up to the model's own.
    """
    known: defaultdict[Any, set[int]] = defaultdict(set)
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

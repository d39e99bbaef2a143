"""The open blocks of one bound model, and opening a call for each of its passes."""

import contextlib
import inspect
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, cast

import torch
from torch import Tensor, nn

from fxprecision._torch import autograd, dynamo_hints
from fxprecision.aliases import Args, Cache, Function
from fxprecision.binding.runtime import mode
from fxprecision.binding.runtime.sites import BoundSite, Choice, TokenInput
from fxprecision.kernels.gpu.hardware import is_capturing
from fxprecision.ops.replay_ops import begin_call, key_for
from fxprecision.ops.rules import entry as entry_of
from fxprecision.replay.calls import ModelCall, Recording, Router, running_checkpoints
from fxprecision.replay.given import Column, Given
from fxprecision.report.bound import bindings_in, policy_of, sites_in
from fxprecision.semantics import orders

_FOREIGN = -2  # in place of a position: the cache is of a kind that cannot tell it
_lock = threading.Lock()


def routers_of(model: nn.Module) -> tuple[list[BoundSite], list[Column]]:
    """Return the router behind each column, in the order in which they run, and those columns."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if policy_of(model) is None:
        raise ValueError("the model is not bound; call fxprecision.apply(model) first")
    runs, counts = [], {}
    for site in (site for site in sites_in(model) if site.choice is not None):
        if not isinstance(site.choice, Choice):
            raise ValueError(f"cannot record or replay {site.name}: {site.choice}")
        counts[site.choice.top_k] = site.name
        column = Column(site.name, site.choice.experts, site.choice.top_k)
        runs += [(order, site, column) for order in site.runs]
    if not counts:
        raise ValueError("the model has no router that chooses experts for a token")
    if len(counts) > 1:
        found = ", ".join(f"{name} picks {count}" for count, name in counts.items())
        raise ValueError(f"the routers pick different numbers of experts: {found}")
    runs.sort(key=lambda run: run[0])
    return [site for _, site, _ in runs], [column for *_, column in runs]


class Blocks:
    """The blocks that are open at one time, outermost first. It never changes."""

    def __init__(self, state: "ReplayState", blocks: tuple[Given | Recording, ...]) -> None:
        self._state = state
        self._given = next((each for each in blocks[::-1] if isinstance(each, Given)), None)
        self._recordings = [each for each in blocks if isinstance(each, Recording)]

    def begin(self, tokens: Tensor, axis: int, start: int) -> ModelCall:
        if is_capturing(tokens.device):
            raise ValueError(
                "a CUDA graph cannot be captured while routing is recorded or replayed"
            )
        known = None if start < 0 else start
        call = ModelCall(tokens, axis, known, self._given, bool(self._recordings))
        if axis == orders.UNKNOWN:
            call.refusal = (
                "the module that was called takes tokens in no known order; call the model"
            )
        elif start == _FOREIGN:
            call.refusal = (
                "its cache does not tell where the tokens stand, as in continuous batching"
            )
        elif start == 0:
            call.refusal = _unfit_generation()
        if call.live:
            self._state.calls.append(call)
            for recording in self._recordings:
                recording._calls.append(call)
        return call


def _unfit_generation() -> str | None:
    """Return why the running `generate`, if any, does not give each row one sequence."""
    frame: FrameType | None = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "generate" and "generation_config" in frame.f_code.co_varnames:
            config = frame.f_locals.get("generation_config")
            if (getattr(config, "num_beams", 1) or 1) > 1:
                return "beam search reorders its rows; record one pass over its result instead"
            if getattr(config, "guidance_scale", None) not in (None, 1):
                return "guidance runs two sequences for each row"
        frame = frame.f_back
    return None


@dataclass
class _Kept:
    """What a checkpoint keeps of its forward pass, so that it recomputes with the same graphs."""

    state: "ReplayState"
    key: Tensor | None
    call: Tensor | None
    offsets: dict[Router, int]  # of each router's first call
    ids: dict[Router, list[Tensor]]  # of each of its calls

    def __call__(self, repeat: Function, *inputs: object) -> object:
        return self.state.resume(self, repeat, *inputs)


class ReplayState:
    """What the bindings of one model share while any block is open. Dynamo traces `around`.

    Attributes:
        key: Of the present `Blocks`.
        call: The key of the call that is running, if one is.
        cache: That of the last call, if it had one.
        calls: Those that have not been checked yet.
    """

    def __init__(self, model: nn.Module, sites: list[BoundSite]) -> None:
        self.sites, self.thread, self.calls = sites, threading.get_ident(), list[ModelCall]()
        self.key: Tensor | None = None
        self.call: Tensor | None = None
        self.cache: Cache | None = None
        self.blocks: list[Given | Recording] = []
        self.bindings = [binding for _, binding in bindings_in(model) if binding.entry is not None]
        self.routers = {
            site: Router(self, site, [i for i, each in enumerate(sites) if each is site])
            for site in sites
        }
        self._counted = tuple(site for site in self.routers if site.runs_in_parts())

    def around(self, entry: TokenInput, function: Function, *arguments: Any) -> Any:
        """Call `function` as one call of the model. Its last two arguments are args and kwargs."""
        args, kwargs = arguments[-2:]
        tokens, cache = orders.first_tensor(args, kwargs), None
        if tokens is None:
            raise ValueError(
                "cannot record or replay a call that has no tensor among its arguments"
            )
        start: int | Tensor = 0 if kwargs.get("use_cache") is False else orders.UNKNOWN
        if entry.parameters is not None:
            named = {**dict(zip(entry.parameters, args, strict=False)), **kwargs}
            caches = [named[name] for name in orders.CACHES if named.get(name) is not None]
            if caches and hasattr(caches[0], "get_seq_length"):
                cache, start = caches[0], caches[0].get_seq_length()
            elif caches:
                start = _FOREIGN if "position_ids" in named else orders.UNKNOWN
            else:
                start = 0
        place = (0, start) if isinstance(start, Tensor) else (start, None)
        call = entry_of(begin_call)(self.key, tokens.detach(), entry.batch_axis, *place)
        dynamo_hints.with_side_effects(self._set, call)
        try:
            if torch.compiler.is_compiling():
                result = function(*arguments)
            else:
                result = self._checked(function, arguments)
        finally:
            dynamo_hints.with_side_effects(self._set, None)
        if cache is not None or self.cache is not None:
            self.cache = cache
        return result

    def _set(self, call: Tensor | None) -> None:
        self.call = call
        for site in self._counted:
            site.seen = 0

    def _checked(self, function: Function, arguments: Args) -> Any:
        live = not autograd.in_backward()
        try:
            result = function(*arguments)
        except BaseException:
            if live and self.calls:
                self.calls.pop().abandon()
            raise
        if live:
            self.check_calls()
        return result

    def check_calls(self) -> None:
        calls, self.calls = self.calls, []
        for call in calls:
            for router in self.routers.values():
                router.check(call)

    def update(self) -> None:
        """Put the present blocks in force, or with none take all of this off the model."""
        self.cache = self.cache if self.blocks else None
        self._install(key_for(Blocks(self, tuple(self.blocks))) if self.blocks else None)

    def _install(self, key: Tensor | None) -> None:
        self.key, state = key, None if key is None else self
        for site, router in self.routers.items():
            site.key, site.replay_state = None if key is None else key_for(router), state
        for binding in self.bindings:
            binding.replay_state = state

    def tie(self, router: Router, call: ModelCall | None, offset: int, ids: Tensor) -> None:
        """Have each running checkpoint keep a router's ids, and hand them back when it recomputes.

        Its backward pass may come after the block has ended, or within another block.
        """
        for block in running_checkpoints():
            whole = call is None or id(block) in call.checkpoints  # it will open its own call again
            kept = _Kept(self, self.key, None if whole else self.call, {}, {})
            kept = cast(_Kept, mode.carry(block, self, kept))
            kept.offsets.setdefault(router, offset)
            kept.ids.setdefault(router, []).append(ids)

    def resume(self, kept: _Kept, repeat: Function, *arguments: object) -> Any:
        changed = [(self, "key call"), *((binding, "replay_state") for binding in self.bindings)]
        for site, router in self.routers.items():
            changed += [(site, "key replay_state repeats seen"), (router, "repeating")]
        before = [(o, name, getattr(o, name)) for o, names in changed for name in names.split()]
        self._install(kept.key)
        self.call = kept.call
        for site, router in self.routers.items():
            site.repeats, site.seen = True, kept.offsets.get(router, 0)
            router.repeating = iter(kept.ids.get(router, ()))
        try:
            return repeat(*arguments)
        finally:
            for owner, name, value in before:
                setattr(owner, name, value)


@contextlib.contextmanager
def opened(
    model: nn.Module, sites: list[BoundSite], block: Given | Recording
) -> Iterator[ReplayState]:
    """Put a block in force. On leaving it without an exception, raise if a call did not fit."""
    with _lock:
        others = {site.replay_state for site in sites if site.replay_state is not None}
        state = others.pop() if others else ReplayState(model, sites)
        if others or state.sites != sites:
            raise ValueError(
                "a block is open on a part of this model, or on a model around it; give both "
                "blocks the same module"
            )
        if state.thread != threading.get_ident():
            raise ValueError("another thread has a block open on this model, and blocks must nest")
        state.blocks.append(block)
        state.update()
    try:
        yield state
    except BaseException:
        state.calls = []
        raise
    finally:
        with _lock:
            nested = state.blocks[-1] is block
            state.blocks[:] = [each for each in state.blocks if each is not block]
            state.update()
    if not nested:
        raise ValueError("this block has ended before one that began within it; blocks must nest")
    if not all(binding.active for binding in state.bindings):
        raise ValueError("the policy was taken off the model within this block, which ended it")
    state.check_calls()


dynamo_hints.pass_through(ReplayState.around, ReplayState._checked)
dynamo_hints.inline_only(ReplayState._set, ReplayState.check_calls)
dynamo_hints.inline_only(orders.first_tensor, ModelCall.abandon)

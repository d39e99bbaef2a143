"""One router's side of a replay and of any number of recordings."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxprecision import torch_private
from fxprecision.binding.sites import BoundSite
from fxprecision.ops import steering

_keys = itertools.count()
_RECENT = 8  # forward passes that a tape remembers where no checkpoint does it for the tape
Calls = list[tuple[Tensor, Tensor]]  # a sample of each call's input, and the ids that it was given


class ModelCall:
    """What is known of the model's present call. Dynamo traces `begin`."""

    def __init__(self, root: object) -> None:
        self.root, self.batch, self.restart = root, 0, False

    def begin(self, binding: object, args: Any, kwargs: Any) -> None:
        given = [kwargs.get("input_ids"), kwargs.get("inputs_embeds")]
        given += [*args, *kwargs.values()] if binding is self.root else []
        tensors = [value for value in given if isinstance(value, Tensor)]
        if tensors:
            batched = tensors[0].dim() > 1 + tensors[0].is_floating_point()
            self.batch = tensors[0].shape[0] if batched else 1
            self.restart = kwargs.get("use_cache") is False  # each call then holds all the tokens


class Column:
    """One run of one router within the model's forward pass."""

    def __init__(self, name: str, given: Tensor | None) -> None:
        self.name, self.given, self.at = name, given, 0  # given: [batch, tokens, top_k]

    def take(self, batch: int, tokens: int, restart: bool) -> Tensor | None:
        """Return the ids of the next `tokens` tokens."""
        if self.given is None:
            return None
        rows, total = self.given.shape[:2]
        self.at = 0 if restart or (self.at == total and tokens > min(1, total - 1)) else self.at
        if rows != batch or self.at + tokens > total:
            raise ValueError(
                f"{self.name} runs on a batch of {batch} with {self.at + tokens} tokens, but the "
                f"ids have the shape [{rows}, {total}, ...]; pad them with -1 for a token that is "
                "to choose for itself"
            )
        self.at += tokens
        return self.given[:, self.at - tokens : self.at]


class Tape:
    """What `ops.steering` asks for a router's ids, and tells of the ones that it used.

    A backward pass may come after the tape's block has ended, or inside another's. So each
    checkpoint around a call keeps the tape, and puts it back for the length of its recomputation.
    """

    def __init__(self, site: BoundSite, top_k: int, call: ModelCall) -> None:
        self.key, self.call, self._top_k = torch.tensor([next(_keys)]), call, top_k
        self.columns = [Column(site.name, None) for _ in site.runs]
        self.logs: list[list[list[Tensor]]] = []  # for each recording and column, its pieces
        self.calls: Calls = []  # those that a backward pass could now be repeating
        self._site, self._turn, self._piece = weakref.ref(site), 0, torch.empty(0)
        steering.tapes[int(self.key)] = self

    def given(self, x: Tensor, batch: int, restart: bool) -> Tensor:
        free = x.new_full((x.shape[:-1].numel(), self._top_k), -1, dtype=torch.int64)
        repeats = torch_private.in_backward()
        ids = self._repeated(x, free) if repeats else self._next(x, free, batch, restart)
        blocks = [block for block, _ in torch_private.recomputers()]
        for block in blocks:
            self._calls_in(block).append((_sample(x), ids))
        if not (blocks or repeats) and torch.is_grad_enabled():  # hooks may checkpoint it
            self.calls = [*self.calls[-_RECENT * len(self.columns) :], (_sample(x), ids)]
        return ids

    def note(self, ids: Tensor, slot: int) -> None:
        self._piece.view(-1, self._top_k)[:, slot : slot + ids.shape[1]] = ids

    def _next(self, x: Tensor, free: Tensor, batch: int, restart: bool) -> Tensor:
        turn, self._turn = self._turn, (self._turn + 1) % len(self.columns)
        column, rows = self.columns[turn], len(free)
        batch = batch or (len(x) if x.dim() > 2 else 1)
        if rows % batch:
            raise ValueError(f"{column.name} sees {rows} tokens, which are no batch of {batch}")
        ids = column.take(batch, rows // batch, restart)
        self._piece = free.clone().view(batch, rows // batch, self._top_k)
        for log in self.logs:
            log[turn][0 if restart else len(log[turn]) :] = [self._piece]
        return free if ids is None else ids.reshape(free.shape).to(x.device)

    def _repeated(self, x: Tensor, free: Tensor) -> Tensor:
        """Of several calls in one checkpoint, take that whose input is most like this one."""
        self._piece = free.clone()
        earlier = [pair for pair in self.calls if pair[1].shape == free.shape]
        if len(earlier) < 2:
            return earlier[0][1] if earlier else free
        sample = _sample(x)
        return min(earlier[::-1], key=lambda pair: float((pair[0] - sample).abs().sum()))[1]

    def _calls_in(self, block: Any) -> Calls:
        kept = vars(block).setdefault("_fxprecision_calls", {})
        if self not in kept:
            kept[self] = []
            torch_private.around_repeat(block, functools.partial(self._put_back, kept[self]))
        return kept[self]

    def _put_back(self, calls: Calls, repeat: Callable[..., Any], *arguments: Any) -> Any:
        if (site := self._site()) is None:
            return repeat(*arguments)
        before = site.key, site.tape, self.calls
        site.key, site.tape, self.calls = self.key, self, calls
        try:
            return repeat(*arguments)
        finally:
            site.key, site.tape, self.calls = before


def _sample(x: Tensor) -> Tensor:
    return x[..., 0].float().flatten().nan_to_num()

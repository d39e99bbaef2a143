"""One call of the model, each router's side of it, and the calls of a recording.

An id belongs to a sequence, a position and a column: one turn of one router. A call knows which
sequences and positions it covers, and a router knows which of those its rows are.
"""

import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from fxprecision._torch import autograd
from fxprecision.binding.runtime.sites import BoundSite, Choice
from fxprecision.replay.given import Given
from fxprecision.semantics import orders

if TYPE_CHECKING:
    from fxprecision.replay.state import ReplayState


def running_checkpoints() -> list[autograd.Block]:
    """Return each block that a backward pass will run again."""
    blocks, hooked = [b for b, _ in autograd.recomputers()], autograd.hooked_recomputer()
    return blocks if hooked is None or hooked in blocks else [*blocks, hooked]


class ModelCall:
    """One call of a bound module from outside the model.

    Attributes:
        tokens: Its ids or hidden states, where its position is known; else None.
        start: The position of its first token, or None if it goes on from the call before.
        refusal: Why no router can run in it, if none can.
        checkpoints: The `id` of each checkpoint around the whole call.
        live: False in a recomputation, which changes nothing.
        chosen: For each column that ran under a recording: its ids, [batch, tokens, top_k].
        rows: For each column that ran: the rows that it has seen, and how many there are.
    """

    def __init__(
        self, tokens: Tensor, axis: int, start: int | None, given: Given | None, records: bool
    ) -> None:
        self.batch, self.length = orders.sizes(orders.token_axes(tokens), max(0, axis))
        self.start, self.records, self._given = start, records, given
        rows = tokens if len(orders.token_axes(tokens)) > 1 else tokens[None]
        self.tokens = rows.clone() if records and start is not None else None
        self.live, self.thread = not autograd.in_backward(), threading.get_ident()
        self.refusal: str | None = None
        self.checkpoints = {id(block) for block in running_checkpoints()}
        self.chosen: dict[int, Tensor] = {}
        self.rows: dict[int, list[int]] = {}
        self._ids: dict[int, Tensor | None] = {}
        self._before = None if given is None else list(given.reached)

    def ids(self, name: str, column: int, length: int) -> Tensor | None:
        """Return what a column is to replay in this call, [batch * length, top_k], if anything."""
        if column not in self._ids:
            given, sizes = self._given, (self.batch, length)
            place = (name, column, sizes, self.start, self.live)
            self._ids[column] = None if given is None else given.take(*place)
        return self._ids[column]

    def abandon(self) -> None:
        """Forget a call that has raised, so that it can be tried again."""
        self.chosen, self.rows = {}, {}
        if self._given is not None and self._before is not None and self.live:
            self._given.reached = self._before


class Router:
    """What `ops.replay_ops` asks for one router's ids, and tells of the ones that it used."""

    def __init__(self, state: "ReplayState", site: BoundSite, columns: list[int]) -> None:
        choice = cast(Choice, site.choice)
        self.name, self.columns, self._state = site.name, columns, state
        self._orders, self._top_k = choice.orders, choice.top_k
        self.repeating: Iterator[Tensor] | None = None  # its forward call's ids, as it recomputes

    def given(
        self, call: ModelCall | None, offset: int, count: int, device: torch.device
    ) -> Tensor:
        """Return the ids of `count` rows, [count, top_k]; -1 where a row chooses for itself."""
        free = torch.full((count, self._top_k), -1, dtype=torch.int64, device=device)
        in_backward = autograd.in_backward()
        if self.repeating is not None and in_backward:
            ids = next(self.repeating, None)
            if ids is None or ids.shape != free.shape:
                raise self._error("its recomputation differs from its forward pass")
        elif call is None:
            raise self._error("it ran outside the modules that the example run went through")
        else:
            column, length, numbers = self._place(call, offset, count, device)
            if not in_backward:
                self._count(call, column, length, count)
            whole = call.ids(self.name, column, length)
            ids = free if whole is None else whole.to(device)[numbers]
        self._state.tie(self, call, offset, ids)
        return ids

    def note(self, call: ModelCall | None, offset: int, ids: Tensor, slot: int) -> None:
        """Learn the ids that some rows really use, [rows, slots], from `slot` on."""
        if call is None or not call.records or autograd.in_backward():
            return
        column, length, numbers = self._place(call, offset, len(ids), ids.device)
        if column not in call.chosen:
            call.chosen[column] = ids.new_full((call.batch, length, self._top_k), -1)
        call.chosen[column].view(-1, self._top_k)[numbers, slot : slot + ids.shape[1]] = ids

    def check(self, call: ModelCall) -> None:
        """Raise if a finished call ran this router on only some of its tokens, or of its turns."""
        rows = [call.rows[column] for column in self.columns if column in call.rows]
        if rows and (len(rows) < len(self.columns) or any(seen < of for seen, of in rows)):
            seen, wanted = sum(seen for seen, _ in rows), rows[0][1] * len(self.columns)
            raise self._error(f"it ran on {seen} rows, where the example run would have {wanted}")

    def _error(self, why: str) -> ValueError:
        return ValueError(f"cannot record or replay {self.name}: {why}")

    def _place(
        self, call: ModelCall, offset: int, count: int, device: torch.device
    ) -> tuple[int, int, Tensor]:
        """Return the rows' column, the length of a sequence there, and the rows' token numbers."""
        if call.refusal:
            raise self._error(call.refusal)
        batch, length = call.batch, call.length
        if self._orders == (orders.BY_SEQUENCE,) and batch:
            length = count // batch
        turn, first = divmod(offset, batch * length or 1)
        fits = [orders.numbers(each, batch, length, first, count, device) for each in self._orders]
        numbers = [each for each in fits if each is not None]
        if turn >= len(self.columns) or not numbers:
            raise self._error(
                f"it runs on {count} rows after {offset}, in a call of {batch} sequences of "
                f"{length} tokens, which does not fit the example run. If the model takes long "
                "inputs in chunks, give fxprecision.apply an example that it cuts too"
            )
        if not all(torch.equal(numbers[0], other) for other in numbers[1:]):
            raise self._error(
                "the example run does not show which token each of its rows is; give "
                "fxprecision.apply several sequences of several tokens"
            )
        return self.columns[turn], length, numbers[0]

    def _count(self, call: ModelCall, column: int, length: int, count: int) -> None:
        if call.thread != threading.get_ident():
            raise self._error("two threads are calling the model at once")
        rows = call.rows.setdefault(column, [0, call.batch * length])
        rows[0] += count
        if rows[0] > rows[1]:
            raise self._error("it runs more often in one call than it did in the example run")


_APART = (
    "the calls in this block are not the steps of one batch of sequences, as with several "
    "micro-batches, two generations or continuous batching; record each batch in a block of its own"
)


class Recording:
    """The experts that the routers used.

    Attributes:
        routers: The weight of the router behind each column of `ids`.
    """

    def __init__(self, routers: list[str]) -> None:
        self.routers, self._calls = routers, list[ModelCall]()
        self._state: ReplayState | None = None  # while the block is open
        self._kept: int | None = None

    def _cached(self) -> int | None:
        """Return the length of the last call's cache, which drops that call's rejected drafts."""
        if self._state is None:
            return self._kept
        cache = self._state.cache
        return None if cache is None else int(cache.get_seq_length())

    def _close(self) -> None:
        self._kept, self._state = self._cached(), None

    @property
    def ids(self) -> Tensor:
        """The int64 ids, as [batch, tokens, routers, top_k]."""
        calls = [call for call in self._calls if call.chosen]
        if not calls:
            raise ValueError("the model did not run in this block, so there are no ids")
        _check_one_batch(calls)
        columns = [self._joined(i, calls) for i in range(len(self.routers))]
        for name, column in zip(self.routers, columns, strict=True):
            if column.shape != columns[0].shape:
                raise ValueError(
                    f"{name} ran on {list(column.shape[:2])} tokens and {self.routers[0]} on "
                    f"{list(columns[0].shape[:2])}, so the routers' ids do not make one tensor"
                )
        return torch.stack([column.to(columns[0].device) for column in columns], 2)

    def _joined(self, column: int, calls: list[ModelCall]) -> Tensor:
        """A position written again, as after a rejected draft, ends all that followed it."""
        calls = [call for call in calls if column in call.chosen]
        if not calls:
            raise ValueError(f"{self.routers[column]} did not run, so it has no ids")
        origin, pieces, end = calls[0].start or 0, list[tuple[int, Tensor]](), 0
        for call in calls:
            start, piece = end if call.start is None else call.start - origin, call.chosen[column]
            if not 0 <= start <= end or call.batch != calls[0].batch:
                raise ValueError(_APART)
            while pieces and pieces[-1][0] >= start:
                pieces.pop()
            if pieces:
                pieces[-1] = pieces[-1][0], pieces[-1][1][:, : start - pieces[-1][0]]
            pieces.append((start, piece))
            end = start + piece.shape[1]
        kept, last = self._cached(), calls[-1].start
        drops = kept is not None and last is not None and kept > last  # and was not just emptied
        return torch.cat([ids for _, ids in pieces], 1)[:, : kept - origin if drops else None]  # type: ignore[operator]


def _check_one_batch(calls: list[ModelCall]) -> None:
    """A call that begins again must hold all the tokens so far, as `use_cache=False` makes it."""
    pieces: list[tuple[int, Tensor]] = []  # each call's first position, and its tokens
    for call in calls:
        if call.start is None or call.tokens is None:
            continue
        if pieces and call.start == pieces[0][0]:
            for start, old in pieces:
                new = call.tokens[:, start - call.start :][:, : old.shape[1]]
                if new.dtype != old.dtype or not torch.equal(new, old):
                    raise ValueError(_APART)
            pieces = []
        pieces.append((call.start, call.tokens))

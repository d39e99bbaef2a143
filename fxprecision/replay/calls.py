"""One call of the model, and each router's side of it.

An id belongs to a sequence, a position and a column: one turn of one router. A call knows which
sequences and positions it covers, and a router knows which of those its rows are.
"""

import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fxprecision import torch_private
from fxprecision.binding.runtime.sites import BoundSite
from fxprecision.replay.given import Given
from fxprecision.semantics import orders


def running_checkpoints() -> list[Any]:
    """Return each block that a backward pass will run again."""
    blocks, hooked = [b for b, _ in torch_private.recomputers()], torch_private.hooked_recomputer()
    return blocks + [hooked] * (hooked is not None and hooked not in blocks)


class Call:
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
        self.live, self.thread = not torch_private.in_backward(), threading.get_ident()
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

    def __init__(self, steering: Any, site: BoundSite, columns: list[int]) -> None:
        choice: Any = site.choice
        self.name, self.columns, self._steering = site.name, columns, steering
        self._orders, self._top_k = choice.orders, choice.top_k
        self.repeating: Iterator[Tensor] | None = None  # its forward call's ids, as it recomputes

    def given(self, call: Call | None, offset: int, count: int, device: torch.device) -> Tensor:
        """Return the ids of `count` rows, [count, top_k]; -1 where a row chooses for itself."""
        free = torch.full((count, self._top_k), -1, dtype=torch.int64, device=device)
        in_backward = torch_private.in_backward()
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
        self._steering.tie(self, call, offset, ids)
        return ids

    def note(self, call: Call | None, offset: int, ids: Tensor, slot: int) -> None:
        """Learn the ids that some rows really use, [rows, slots], from `slot` on."""
        if call is None or not call.records or torch_private.in_backward():
            return
        column, length, numbers = self._place(call, offset, len(ids), ids.device)
        if column not in call.chosen:
            call.chosen[column] = ids.new_full((call.batch, length, self._top_k), -1)
        call.chosen[column].view(-1, self._top_k)[numbers, slot : slot + ids.shape[1]] = ids

    def check(self, call: Call) -> None:
        """Raise if a finished call ran this router on only some of its tokens, or of its turns."""
        rows = [call.rows[column] for column in self.columns if column in call.rows]
        if rows and (len(rows) < len(self.columns) or any(seen < of for seen, of in rows)):
            seen, wanted = sum(seen for seen, _ in rows), rows[0][1] * len(self.columns)
            raise self._error(f"it ran on {seen} rows, where the example run would have {wanted}")

    def _error(self, why: str) -> ValueError:
        return ValueError(f"cannot record or replay {self.name}: {why}")

    def _place(
        self, call: Call, offset: int, count: int, device: torch.device
    ) -> tuple[int, int, Tensor]:
        """Return the rows' column, the length of a sequence there, and the rows' token numbers."""
        if call.refusal:
            raise self._error(call.refusal)
        batch, length = call.batch, call.length
        if self._orders == (orders.BY_SEQUENCE,) and batch:
            length = count // batch
        turn, first = divmod(offset, batch * length or 1)
        fits = [
            orders.numbers(order, batch, length, first, count, device) for order in self._orders
        ]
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

    def _count(self, call: Call, column: int, length: int, count: int) -> None:
        if call.thread != threading.get_ident():
            raise self._error("two threads are calling the model at once")
        rows = call.rows.setdefault(column, [0, call.batch * length])
        rows[0] += count
        if rows[0] > rows[1]:
            raise self._error("it runs more often in one call than it did in the example run")

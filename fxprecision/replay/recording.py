"""What `record_routing` yields: the calls of one block, joined by position."""

from typing import Any

import torch
from torch import Tensor

from fxprecision.replay.calls import Call

_APART = (
    "the calls in this block are not the steps of one batch of sequences, as with several "
    "micro-batches, two generations or continuous batching; record each batch in a block of its own"
)


class Routing:
    """The experts that the routers used.

    Attributes:
        routers: The weight of the router behind each column of `ids`.
    """

    def __init__(self, routers: list[str]) -> None:
        self.routers, self._calls = routers, list[Call]()
        self._steering: Any = None  # while the block is open
        self._kept: int | None = None

    def _cached(self) -> int | None:
        """Return the length of the last call's cache, which drops that call's rejected drafts."""
        if self._steering is None:
            return self._kept
        cache = self._steering.cache
        return None if cache is None else int(cache.get_seq_length())

    def _close(self) -> None:
        self._kept, self._steering = self._cached(), None

    @property
    def ids(self) -> Tensor:
        """The int64 ids, as [batch, tokens, routers, top_k]."""
        calls = [call for call in self._calls if call.chosen]
        if not calls:
            raise ValueError("the model did not run in this block, so there are no ids")
        _check_one_batch([call for call in calls if call.tokens is not None])
        columns = [self._joined(i, calls) for i in range(len(self.routers))]
        for name, column in zip(self.routers, columns, strict=True):
            if column.shape != columns[0].shape:
                raise ValueError(
                    f"{name} ran on {list(column.shape[:2])} tokens and {self.routers[0]} on "
                    f"{list(columns[0].shape[:2])}, so the routers' ids do not make one tensor"
                )
        return torch.stack([column.to(columns[0].device) for column in columns], 2)

    def _joined(self, column: int, calls: list[Call]) -> Tensor:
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


def _check_one_batch(calls: list[Call]) -> None:
    """A call that begins again must hold all the tokens so far, as `use_cache=False` makes it."""
    pieces: list[Any] = []
    for call in calls:
        if pieces and call.start == pieces[0].start:
            for old in pieces:
                new = call.tokens[:, old.start - call.start :][:, : old.length]  # type: ignore[index]
                if new.dtype != old.tokens.dtype or not torch.equal(new, old.tokens):
                    raise ValueError(_APART)
            pieces = []
        pieces.append(call)

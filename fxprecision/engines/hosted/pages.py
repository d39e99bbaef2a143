"""An engine's flat batch and paged KV cache, in the form of transformers' padded batch and cache.

A rule for the body makes padding change no bit, so requests may be grouped as is fastest.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

_MOST_KEYS = 1 << 16  # in one pass, since each layer copies them out of their pages
_FREE_PADDING = 32  # tokens, which cost less than reading the weights for one more pass


class Request(NamedTuple):
    """One sequence's share of a step. Requests sort in an order in which they may run."""

    cached: int  # its tokens that the cache holds
    new: int
    start: int  # of its new tokens in the flat batch
    row: int  # of the block table


class Pages(NamedTuple):
    """One layer's cache, for one step.

    Attributes:
        blocks: [blocks, block_size, heads, key width + value width].
        table: [requests, most blocks], the blocks of each request in order.
        slots: [tokens], where each new token goes, counted through all blocks.
    """

    blocks: Tensor
    table: Tensor
    slots: Tensor


def grouped(requests: list[Request]) -> list[list[Request]]:
    """Cut a step into passes of the model, each with little padding.

    With prefix caching, a request may read blocks that another writes in the same step. The writer
    has fewer cached tokens, so it runs in an earlier pass or in the same one.
    """
    groups: list[list[Request]] = []
    real = widest = longest = 0
    for request in sorted(requests):
        length, rows = request.cached + request.new, len(groups[-1]) + 1 if groups else 0
        real, widest, longest = real + request.new, max(widest, request.new), max(longest, length)
        if rows and rows * widest <= 1.125 * real + _FREE_PADDING and rows * longest <= _MOST_KEYS:
            groups[-1].append(request)
        else:
            groups.append([request])
            real, widest, longest = request.new, request.new, length
    return groups


class Pass:
    """Some requests as one batch [B, S] that is padded on the left, whose last L columns run.

    A row with fewer than L new tokens repeats its first, and those results are dropped.

    Attributes:
        mask: [B, S], 1 for a real token.
        tokens: [B, L], each column's place in the flat batch.
        new: [B * L'], those of the B * L columns that count, and `places` their part of `tokens`.
    """

    def __init__(self, requests: list[Request], device: torch.device) -> None:
        cached, new, start, rows = torch.tensor(requests, device="cpu").T[..., None]
        keys, queries = int((cached + new).max()), int(new.max())
        positions = torch.arange(-keys, 0, device="cpu") + cached + new
        steps = positions[:, -queries:] - cached
        tokens, counted = start + steps.clamp(min=0), (steps >= 0).flatten().nonzero()[:, 0]
        self.mask, self.tokens = (positions >= 0).long().to(device), tokens.to(device)
        self.new, self.places = counted.to(device), tokens.flatten()[counted].to(device)
        self.cached, self.reads = keys - queries, bool(cached.any())
        # Padding reads its row's first token, since a stray NaN would survive the mask.
        self._rows, self._positions = rows.to(device), positions.clamp(min=0).to(device)
        self._slots: dict[int, tuple[Tensor, Tensor]] = {}

    def slots_in(self, pages: Pages) -> tuple[Tensor, Tensor]:
        """Return the slots to write and to read. Layers that share a table share these."""
        if (key := id(pages.table)) not in self._slots:
            size = pages.blocks.shape[1]
            blocks = pages.table[self._rows, self._positions // size].long()
            read = (blocks * size + self._positions % size).flatten()
            # A warm-up's tokens have no slot, and go to the first block, which no request has.
            self._slots[key] = pages.slots[self.places].long().clamp(min=0), read
        return self._slots[key]


class PagedLayer(DynamicLayer):
    """A layer of transformers' cache that keeps its keys and values in the engine's pages."""

    def __init__(self, pages: Pages | None, batch: Pass) -> None:
        super().__init__()
        self._pages, self._batch, self._length = pages, batch, batch.cached

    def get_seq_length(self) -> int:
        return self._length

    def update(
        self, keys: Tensor, values: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        """Store keys and values of [B, heads, L, width], and return all S of each."""
        batch, pages = self._batch, self._pages
        assert pages is not None
        rows, heads, queries, width = keys.shape
        flat = pages.blocks.view(-1, *pages.blocks.shape[2:])
        written, read = batch.slots_in(pages)
        both = torch.cat([keys.transpose(1, 2), values.transpose(1, 2)], -1).flatten(0, 1)
        flat.index_copy_(0, written, both.index_select(0, batch.new))
        self._length += queries
        if not batch.reads:
            return keys, values
        both = flat.index_select(0, read).view(rows, self._length, heads, -1).transpose(1, 2)
        return both[..., :width], both[..., width:]

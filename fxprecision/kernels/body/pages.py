"""An engine's paged cache of keys and values, as the attention kernels read it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Pages(NamedTuple):
    """One layer's cache, for one step on a flat batch of T tokens.

    Attributes:
        keys: [pages, page size, G, D], with any strides but for a contiguous last axis.
        values: [pages, page size, G, E], likewise.
        table: [requests, most pages] in int32, each request's pages in order. An entry that has
            been freed must still name some page.
        slots: [T] in int64, where each token goes, counted through all pages. -1 is nowhere.
        starts: [requests + 1] in int32, where each request's tokens begin. Later ones are padding.
        longest: No request has more keys than this.
        decodes: Whether no request has more than one token.
    """

    keys: Tensor
    values: Tensor
    table: Tensor
    slots: Tensor
    starts: Tensor
    longest: int
    decodes: bool

    def store(self, k: Tensor, v: Tensor) -> None:
        """Write k [T, G, D] and v [T, G, E] to their slots. On a GPU this waits for the device."""
        real, size = self.slots >= 0, self.keys.shape[1]
        place = self.slots[real] // size, self.slots[real] % size
        self.keys[place], self.values[place] = k[real], v[real]

    def gathered(self, requests: slice, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Copy the keys at the positions [n, S] of n requests, and their values: [n, G, S, ...]."""
        size = self.keys.shape[1]
        place = self.table[requests].gather(1, keys.long() // size).long(), keys.long() % size
        return self.keys[place].transpose(1, 2), self.values[place].transpose(1, 2)


def scattered(
    like: Tensor, shapes: list[tuple[int, int]], counts: list[int], size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return keys and values that are all NaN, and a table that gives out their pages backwards.

    There is room for sequences of `counts` tokens, in pages of `size`. `shapes` are (G, D), (G, E).
    """
    each = -(-max(counts) // size)
    table = torch.arange(len(counts) * each, dtype=torch.int32, device=like.device).flip(0)
    keys, values = (like.new_full((len(table), size, *shape), torch.nan) for shape in shapes)
    return keys, values, table.view(-1, each)

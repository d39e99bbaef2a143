"""The ids of one replay: reading them as engines give them, and handing each call its part."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fxprecision.ops.routing import faults_in
from fxprecision.semantics.names import without_wrappers

Array = Tensor | np.ndarray
Ids = Array | Sequence[Array]


class Column(NamedTuple):
    """One turn of one router."""

    name: str
    experts: int
    top_k: int


class Given:
    """Checked ids, [batch, tokens, columns, top_k].

    Attributes:
        needed: How many of the tokens the model must run on. The rest have no ids.
        origin: The position of the first token; None until the first call shows it.
        reached: For each column, the end of the last call's tokens.
        ran: Whether any router has taken ids.
    """

    def __init__(self, ids: Tensor, needed: int, origin: int | None) -> None:
        self.ids, self.needed, self.origin = ids, needed, origin
        self.reached, self.ran = [0] * ids.shape[2], False

    def take(
        self, name: str, column: int, sizes: tuple[int, int], start: int | None, live: bool
    ) -> Tensor:
        """Return one column of a call of [batch, length] tokens, as [batch * length, top_k]."""
        (batch, length), (rows, total), at = sizes, self.ids.shape[:2], self.reached[column]
        if start is not None:
            self.origin = start if self.origin is None else self.origin
            start -= self.origin
        elif live:  # it goes on from the last call, or begins again once the ids are used up
            start = 0 if at >= self.needed and length > min(1, self.needed - 1) else at
        else:  # a compiled checkpoint is recomputing the whole call, whose place is lost
            start = 0 if length >= self.needed else -1
        if rows != batch or not 0 <= start <= total - length:
            raise ValueError(
                f"{name} runs on a batch of {batch} with {start + length} tokens, but the ids have "
                f"the shape [{rows}, {total}, ...]; pad them with -1 for a token that is to choose "
                "for itself"
            )
        if live:
            self.reached[column], self.ran = start + length, True
        return self.ids[:, start : start + length, column].flatten(0, 1)

    def check_used(self, columns: list[Column]) -> None:
        for column, reached in zip(columns, self.reached, strict=True):
            if 0 < reached < self.needed:
                raise ValueError(
                    f"{column.name} ran on {reached} tokens, but the ids have the shape "
                    f"{list(self.ids.shape)}"
                )


def read(
    model: nn.Module, ids: Ids, columns: list[Column], mask: Array | None, positions: Array | None
) -> Given:
    """Check the arguments of `replay_routing`, and lay the ids out as the model's input is."""
    is_list = isinstance(ids, list | tuple) and any(getattr(each, "ndim", 0) == 3 for each in ids)
    if not is_list and mask is None and positions is None:
        whole = _of_routers(model, ids, columns, (3, 4))
        whole = whole if whole.dim() == 4 else whole[None]
        return _checked(Given(whole, whole.shape[1], None), columns)
    if not isinstance(ids, list | tuple):
        raise ValueError(
            "with attention_mask or position_ids, the ids are a list: one [tokens, columns, top_k] "
            "for each sequence, without padding. A tensor already lies as the model's input does"
        )
    sequences = [_of_routers(model, each, columns, (3,)) for each in ids]
    shape, places = _places(sequences, mask, positions)
    whole = torch.full((shape[0] * shape[1], len(columns), columns[0].top_k), -1, device="cpu")
    needed = 0
    for i, (own, place) in enumerate(zip(sequences, places, strict=True)):
        if len(place) - len(own) not in (0, 1):
            raise ValueError(
                f"sequence {i} has {len(place)} tokens, but ids for {len(own)}; only its last "
                "token may lack them"
            )
        whole[place[: len(own)]] = own.cpu()
        needed = max(needed, int(place[len(own) - 1]) % shape[1] + 1 if len(own) else 0)
    return _checked(Given(whole.unflatten(0, shape), needed, 0), columns)


def _places(
    sequences: list[Tensor], mask: Array | None, positions: Array | None
) -> tuple[tuple[int, int], Sequence[Tensor]]:
    """Return the shape of the model's input, and where in it each sequence's tokens lie."""
    if mask is None and positions is None:
        if len(lengths := {len(each) for each in sequences}) > 1:
            raise ValueError(
                "the sequences differ in length; pass attention_mask for padded rows, or "
                "position_ids for packed ones"
            )
        mask = torch.ones(len(sequences), lengths.pop() + 1, device="cpu")
    given = [torch.as_tensor(each).cpu() for each in (mask, positions) if each is not None]
    given = [each[None] if each.dim() == 1 else each for each in given]
    if any(each.dim() != 2 or each.shape != given[0].shape for each in given):
        shapes = " and ".join(str(list(each.shape)) for each in given)
        raise ValueError(
            f"expected attention_mask and position_ids as [rows, tokens], got {shapes}"
        )
    rows, width = given[0].shape
    real = torch.ones_like(given[0]) if mask is None else given[0]
    places = [row * width + own.nonzero()[:, 0] for row, own in enumerate(real)]
    if positions is not None:  # a sequence ends where the positions fail to go up by one
        flat = given[-1].flatten()
        cuts = [((flat[row].diff() != 1).nonzero()[:, 0] + 1).tolist() for row in places]
        pairs = zip(places, cuts, strict=True)
        places = [part for row, at in pairs if len(row) for part in row.tensor_split(at)]
    if len(places) != len(sequences):
        name = "attention_mask" if positions is None else "position_ids"
        raise ValueError(
            f"{name} has {len(places)} sequences, but there are ids for {len(sequences)}"
        )
    return (rows, width), places


def _of_routers(
    model: nn.Module, ids: Ids, columns: list[Column], ranks: tuple[int, ...]
) -> Tensor:
    """Return a copy in int64, without the columns of any layers that have no router."""
    ids = ids if isinstance(ids, Tensor) else torch.tensor(ids, device="cpu")
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"ids must be integers, got {ids.dtype}")
    ids, top_k = ids.to(torch.int64, copy=True), columns[0].top_k
    if ids.dim() in ranks and ids.shape[-2:] == (len(columns), top_k):
        return ids
    layers, own = layers_of(model, columns)
    if ids.dim() in ranks and ids.shape[-2:] == (layers, top_k):
        return ids[..., own, :]
    counts = f"{len(columns)} routers" + f" or {layers} layers" * (layers != len(columns))
    lead = "batch, tokens" if 4 in ranks else "tokens"
    raise ValueError(
        f"expected ids of the shape [{lead}, {counts}, top {top_k}], got {list(ids.shape)}"
    )


def layers_of(model: nn.Module, columns: list[Column]) -> tuple[int, list[int]]:
    """Return the length of the list of layers that holds the routers, and each one's place."""
    found = [re.match(r"(.*?)\b(\d+)\.", column.name) for column in columns]
    places = [int(each[2]) for each in found if each]
    lists = {each[1] for each in found if each}
    if len(lists) == 1 and len(set(places)) == len(columns):
        (name,) = lists
        for path, module in model.named_modules():
            listed = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
            if listed and f".{without_wrappers(f'{path}.')}".endswith(f".{name or '.'}"):
                if len(module) > max(places):  # type: ignore[arg-type]
                    return len(module), places  # type: ignore[arg-type]
    return len(columns), list(range(len(columns)))


def _checked(given: Given, columns: list[Column]) -> Given:
    for ids, column in zip(given.ids.unbind(2), columns, strict=True):
        for fault, tokens in faults_in(ids, column.experts).items():
            if tokens.any():
                row, token = tokens.nonzero()[0].tolist()
                where = f"token {token} of sequence {row}"
                raise ValueError(f"{column.name}: {where} has {fault}: {ids[row, token].tolist()}")
    return given

"""`record_routing` and `replay_routing`: the experts that a bound model's routers choose."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxprecision.binding.facts import Choice
from fxprecision.binding.sites import BoundSite
from fxprecision.ops.routing import faults_in
from fxprecision.replay.tapes import Column, ModelCall, Tape
from fxprecision.report.bound import bindings_in, policy_of, sites_in


def _routers(model: nn.Module) -> tuple[list[BoundSite], int]:
    """Return the routers that choose, and how many experts each picks."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if policy_of(model) is None:
        raise ValueError("the model is not bound; call fxprecision.apply(model) first")
    sites = [site for site in sites_in(model) if site.choice is not None]
    counts = {}
    for site in sites:
        if not isinstance(site.choice, Choice):
            raise ValueError(f"cannot record or replay {site.name}: {site.choice}")
        counts[site.choice.top_k] = site.name
    if len(counts) != 1:
        found = ", ".join(f"{name} picks {count}" for count, name in counts.items())
        raise ValueError(
            f"the routers pick different numbers of experts: {found}"
            if counts
            else "the model has no router that chooses experts for a token"
        )
    return sites, next(iter(counts))


def _in_order(sites: list[BoundSite]) -> list[tuple[BoundSite, int]]:
    """Return each run of a router, as the site and its turn, in the order in which they run."""
    runs = [(order, site, turn) for site in sites for turn, order in enumerate(site.runs)]
    return [(site, turn) for _, site, turn in sorted(runs, key=lambda run: run[0])]


@contextlib.contextmanager
def _steered(model: nn.Module, sites: list[BoundSite], top_k: int) -> Iterator[None]:
    """Give each router a tape, unless an enclosing block has."""
    if sites[0].key is not None:
        yield
        return
    bindings = [binding for _, binding in bindings_in(model)]
    call = ModelCall(bindings[0])
    for site in sites:
        site.tape = Tape(site, top_k, call)
        site.key = site.tape.key
    for binding in bindings:
        binding.call = call
    try:
        yield
    finally:
        for site in sites:
            site.key = None
        for binding in bindings:
            del binding.call


class Routing:
    """What `record_routing` yields."""

    def __init__(self, columns: list[tuple[str, list[Tensor]]]) -> None:
        self._columns = columns
        self.routers = [name for name, _ in columns]

    @property
    def ids(self) -> Tensor:
        """The int64 ids, as [batch, tokens, routers, top_k]."""
        shapes = {name: [tuple(p.shape[:2]) for p in pieces] for name, pieces in self._columns}
        sizes = {name: (*{b for b, _ in s}, sum(t for _, t in s)) for name, s in shapes.items()}
        for name, size in sizes.items():
            if len(size) != 2 or size != sizes[self.routers[0]]:
                ran = (
                    f"ran on batches and tokens of {shapes[name][:4]}"
                    if shapes[name]
                    else "did not run"
                )
                raise ValueError(f"{name} {ran}, so the routers' ids do not make one tensor")
        device = self._columns[0][1][0].device
        return torch.stack([torch.cat(pieces, 1).to(device) for _, pieces in self._columns], 2)


@contextlib.contextmanager
def record_routing(model: nn.Module) -> Iterator[Routing]:
    """Record the experts that a bound model uses in a `with` block.

    The calls of one `generate` join along tokens.

    Args:
        model: A module that `apply` has bound.

    Yields:
        A recording. Its `ids` are int64, [batch, tokens, routers, top_k], and its `routers` names
        the third axis.

    Raises:
        ValueError: If the model is not bound, or a router does not choose for each token.

    Example:
        >>> with fxprecision.record_routing(model) as routing:  # doctest: +SKIP
        ...     sequences = model.generate(prompts, max_new_tokens=32)
    """
    sites, top_k = _routers(model)
    with _steered(model, sites, top_k):
        logs = {site: [list[Tensor]() for _ in site.runs] for site in sites}
        for site in sites:
            site.tape.logs.append(logs[site])
        try:
            yield Routing([(site.name, logs[site][turn]) for site, turn in _in_order(sites)])
        finally:
            for site in sites:
                site.tape.logs.pop()


def _checked(ids: Any, runs: list[tuple[BoundSite, int]], top_k: int) -> Tensor:
    ids = ids if isinstance(ids, Tensor) else torch.tensor(ids)
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"ids must be integers, got {ids.dtype}")
    if ids.dim() not in (3, 4) or ids.shape[-2:] != (len(runs), top_k):
        raise ValueError(
            f"expected ids of the shape [batch, tokens, {len(runs)} routers, top {top_k}], "
            f"got {list(ids.shape)}"
        )
    ids = ids.to(torch.int64, copy=True).reshape(-1 if ids.dim() == 4 else 1, *ids.shape[-3:])
    for column, (site, _) in zip(ids.unbind(2), runs, strict=True):
        assert isinstance(site.choice, Choice)
        for fault, tokens in faults_in(column, site.choice.experts).items():
            if tokens.any():
                row, token = tokens.nonzero()[0].tolist()
                where = f"token {token} of sequence {row}"
                raise ValueError(f"{site.name}: {where} has {fault}: {column[row, token].tolist()}")
    return ids


@contextlib.contextmanager
def replay_routing(model: nn.Module, ids: Any) -> Iterator[None]:
    """Make a bound model's routers choose the given experts in a `with` block.

    The top-k weights still come from the live logits, so the routers learn.

    Args:
        model: A module that `apply` has bound.
        ids: [batch, tokens, routers, top_k] in any integer dtype, or one sequence of that, which
            is vLLM's `routed_experts`. A token with -1 in every slot chooses for itself.

    Raises:
        ValueError: If the model is not bound, the shape does not fit its run, or an id is out of
            range or repeated.
        TypeError: If `ids` are not integers.

    Example:
        >>> with fxprecision.replay_routing(model, routing.ids):  # doctest: +SKIP
        ...     logits = model(sequences[:, :-1]).logits
    """
    sites, top_k = _routers(model)
    runs = _in_order(sites)
    ids = _checked(ids, runs, top_k)
    with _steered(model, sites, top_k):
        before = [site.tape.columns for site in sites]
        for site in sites:
            site.tape.columns = list(site.tape.columns)
        columns = [
            Column(site.name, own) for (site, _), own in zip(runs, ids.unbind(2), strict=True)
        ]
        for (site, turn), column in zip(runs, columns, strict=True):
            site.tape.columns[turn] = column
        try:
            yield
        finally:
            for site, earlier in zip(sites, before, strict=True):
                site.tape.columns = earlier
    for column in columns:
        if 0 < column.at < ids.shape[1]:
            raise ValueError(
                f"{column.name} ran on {column.at} tokens, but the ids have the shape "
                f"{list(ids.shape)}"
            )

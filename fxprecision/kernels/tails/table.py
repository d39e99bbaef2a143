"""Every tail, by name."""

from fxprecision.errors import suggest
from fxprecision.kernels.tails.base import Tail
from fxprecision.kernels.tails.route import Route
from fxprecision.kernels.tails.stats import Stats, StatsGrad
from fxprecision.kernels.tails.store import Accumulate, Store

TAILS = {tail.name: tail for tail in (Store(), Accumulate(), Route(), Stats(), StatsGrad())}


def tail_named(name: str) -> Tail:
    if name not in TAILS:
        raise ValueError(f"unknown tail {name!r}; {suggest(name, TAILS)}")
    return TAILS[name]

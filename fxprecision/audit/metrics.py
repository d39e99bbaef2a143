"""Running statistics of constant size, and what a command makes of them."""

import json
import math
from dataclasses import dataclass, field

import torch
from tabulate import tabulate
from torch import Tensor

from fxprecision.aliases import Json
from fxprecision.errors import InputError

Table = tuple[str, list[str], list[list[str]]]  # its title, header and rows
_BINS_PER_OCTAVE, _LOWEST, _HIGHEST = 32, -64, 32  # powers of two
_BLOCK = 1 << 18  # logits widened to float64 at one time


@dataclass
class Figures:
    data: Json

    def to_json(self) -> str:
        return json.dumps(self.data, indent=1)


def shown(table: Table) -> str:
    title, header, rows = table
    return f"{title}\n{tabulate(rows, header, disable_numparse=True)}"


def refuse_nan(reference: Tensor, what: str) -> Tensor:
    if reference.isnan().any():
        raise InputError(f"the model's {what} are not finite, so there is nothing to compare with")
    return reference


@dataclass
class Rate:
    count: int = 0
    total: int = 0

    def add(self, flags: Tensor) -> None:
        self.count, self.total = self.count + int(flags.sum()), self.total + flags.numel()

    def summary(self) -> Json:
        """The rate with its 95% Wilson interval."""
        n, z = max(1, self.total), 1.96
        rate = self.count / n
        centre, scale = rate + z * z / (2 * n), 1 + z * z / n
        spread = z * math.sqrt(rate * (1 - rate) / n + z * z / (4 * n * n))
        low = max(0.0, (centre - spread) / scale) if self.count else 0.0
        interval = [low, min(1.0, (centre + spread) / scale)]
        return {"count": self.count, "total": self.total, "rate": rate, "interval": interval}


class Share:
    """One sum over tokens as a share of another."""

    def __init__(self) -> None:
        self._moments = torch.zeros(3, 3, dtype=torch.float64)  # of 1, the part and the whole

    def add(self, part: Tensor, whole: Tensor) -> None:
        rows = torch.stack([torch.ones_like(part), part, whole]).double().cpu()
        self._moments += rows @ rows.T

    def summary(self) -> Json:
        """The share with its 95% interval, by the delta method."""
        (n, part, whole), (_, parts, both), (*_, wholes) = self._moments.tolist()
        if whole <= 0:
            return {"share": 0.0, "interval": [0.0, 0.0]}
        share = part / whole
        variance = max(0.0, parts - 2 * share * both + share**2 * wholes) * n / max(1, n - 1)
        spread = 1.96 * math.sqrt(variance) / whole
        return {"share": share, "interval": [share - spread, share + spread]}


class Spread:
    """Non-negative values: their exact mean and maximum, and quantiles to within 2.2%."""

    def __init__(self) -> None:
        self.counts = torch.zeros((_HIGHEST - _LOWEST) * _BINS_PER_OCTAVE + 1, dtype=torch.int64)
        self.sum = self.max = 0.0

    def add(self, values: Tensor) -> None:
        values = values.double().cpu().flatten().nan_to_num(2.0**_HIGHEST, 2.0**_HIGHEST)
        if values.numel():
            octaves = values.log2().clamp(_LOWEST, _HIGHEST) - _LOWEST
            bins = (octaves * _BINS_PER_OCTAVE).ceil().long()
            self.counts += bins.bincount(minlength=len(self.counts))
            self.sum, self.max = self.sum + float(values.sum()), max(self.max, float(values.max()))

    def quantile(self, share: float) -> float:
        rank = math.ceil(share * int(self.counts.sum()))
        index = int(torch.searchsorted(self.counts.cumsum(0), rank))
        return min(self.max, 2 ** (index / _BINS_PER_OCTAVE + _LOWEST)) if index else 0.0

    def mean(self) -> float:
        return self.sum / max(1, int(self.counts.sum()))

    def by_octave(self, low: int, high: int) -> list[int]:
        """Counts in (2^i, 2^(i+1)] for i in range(low, high); the ends take in all beyond."""
        edges = [(i - _LOWEST) * _BINS_PER_OCTAVE + 1 for i in range(low + 1, high)]
        return [int(part.sum()) for part in self.counts.tensor_split(edges)]


@dataclass
class LogitErrors:
    """Logits against reference logits."""

    changed: Rate = field(default_factory=Rate)
    kl: Spread = field(default_factory=Spread)
    error: Spread = field(default_factory=Spread)
    surprise: float = 0.0
    labelled: int = 0
    last_kl: Tensor = field(default_factory=lambda: torch.empty(0))  # of each row last added

    def add(self, logits: Tensor, reference: Tensor, labels: Tensor | None) -> Tensor:
        """Return which rows change their greedy token. A label below 0 is unknown.

        The log-prob error is that of the label or, with none, of the reference's greedy token.
        """
        logits, reference = (t.reshape(-1, t.shape[-1]) for t in (logits, reference))
        if labels is None or len(labels) != len(logits):
            labels = torch.full((len(logits),), -1, device=logits.device)
        flags, rows = torch.empty_like(labels, dtype=torch.bool), max(1, _BLOCK // logits.shape[1])
        self.last_kl = torch.empty_like(labels, dtype=torch.float64)
        for got, want, label, changed, kl in zip(
            *(t.split(rows) for t in (logits, reference, labels, flags, self.last_kl)), strict=True
        ):
            got, want = got.double().log_softmax(-1), want.double().log_softmax(-1)
            top, greedy = refuse_nan(want, "logits").max(-1)
            lost = got.isnan().any(-1)  # as wrong as can be counted
            changed.copy_((want.gather(1, got.argmax(-1, keepdim=True))[:, 0] < top) | lost)
            got = got.nan_to_num(-(2.0**_HIGHEST), neginf=-math.inf)
            gap = (want - got).where(want > -math.inf, 0.0)
            self.kl.add(kl.copy_((want.exp() * gap).sum(-1).clamp(min=0)))
            known = (label >= 0) & (label < got.shape[1])
            column = label.where(known, greedy)[:, None]
            self.error.add(gap.gather(1, column).abs())
            self.surprise -= float(got.gather(1, column)[known].sum())
            self.labelled += int(known.sum())
        self.changed.add(flags)
        return flags

    def summary(self) -> Json:
        error = {"mean": self.error.mean(), "p99": self.error.quantile(0.99), "max": self.error.max}
        perplexity = math.exp(min(700, self.surprise / self.labelled)) if self.labelled else None
        return {
            "changed_tokens": self.changed.summary(),
            "kl": self.kl.mean(),
            "log_prob_error": error,
            "perplexity": perplexity,
        }

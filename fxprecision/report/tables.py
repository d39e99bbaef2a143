"""The site report, as a table and as JSON."""

import json
from dataclasses import dataclass, field
from typing import Any

from fxprecision.policy.model import Policy
from fxprecision.report.body import Body
from fxprecision.report.sites import Site
from fxprecision.semantics.names import family, shared_name

_COLUMNS = ("role", "weight", "status", "before", "after", "fused", "kernel")
_WRAP_AT = {"fused": 28, "kernel": 28}


@dataclass
class Report:
    """Every router and head that was found, and what the policy does to each.

    `body` is None unless the policy has a rule for it.
    """

    policy: Policy
    sites: list[Site]
    notes: list[str] = field(default_factory=list)
    body: Body | None = None

    def to_json(self) -> str:
        """Return a JSON object with `policy`, `fingerprint`, `sites`, `notes` and any `body`."""
        document: dict[str, Any] = {
            "policy": self.policy.name,
            "fingerprint": self.policy.fingerprint,
            "sites": [vars(site) for site in self.sites],
            "notes": self.notes,
        }
        document |= {"body": self.body.to_dict()} if self.body else {}
        return json.dumps(document, indent=1, default=str)

    def __str__(self) -> str:
        alike: dict[tuple[Any, ...], list[str]] = {}
        for site in self.sites:
            cells = (site.status, _flow(site.before), _flow(site.after), ", ".join(site.fused))
            remarks = tuple(text for text in (site.reason, *site.notes) if text)
            key = (site.role, family(site.weight), site.shape, cells, site.kernel or "", remarks)
            alike.setdefault(key, []).append(site.weight)
        rows, lines = [], []
        for (role, _, _, cells, kernel, remarks), weights in alike.items():
            name = shared_name(weights)
            rows.append((role + f" x{len(weights)}" * (len(weights) > 1), name, *cells, kernel))
            lines += [f"{name}: {remark}" for remark in remarks]
        table = _table(rows) if rows else "No router or head found."
        applied = sum(site.status == "applied" for site in self.sites)
        title = f"Policy {self.policy.name} ({self.policy.fingerprint})"
        summary = f"{title}: {applied} of {len(self.sites)} sites applied"
        body = [self.body.summary(), *map(str, self.body.findings)] if self.body else []
        return "\n".join([summary, table, *lines, *body, *self.notes])


def _table(rows: list[tuple[str, ...]]) -> str:
    from tabulate import tabulate  # here, so that the GPU check runs where it is missing

    filled = {name: cells for name, *cells in zip(_COLUMNS, *rows, strict=True) if any(cells)}
    return tabulate(filled, "keys", maxcolwidths=[_WRAP_AT.get(name) for name in filled])


def _flow(dtypes: dict[str, str]) -> str:
    if not dtypes:
        return ""
    text = f"{dtypes['input']} x {dtypes['weight']} -> {dtypes['logits']}"
    return text.replace("bfloat", "bf").replace("float", "fp")

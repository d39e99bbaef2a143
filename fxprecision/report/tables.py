"""The report on a model, as a table, as JSON, and as a folder with what each pass did."""

import difflib
import itertools
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import torch
import yaml

from fxprecision._torch import compilation
from fxprecision.aliases import Args, Json
from fxprecision.policy.model import Policy
from fxprecision.report.sites import Body, Site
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
        document: Json = {
            "policy": self.policy.name,
            "fingerprint": self.policy.fingerprint,
            "sites": [vars(site) for site in self.sites],
            "notes": self.notes,
        }
        document |= {"body": self.body.to_dict()} if self.body else {}
        return json.dumps(document, indent=1, default=str)

    def __str__(self) -> str:
        alike: dict[Args, list[str]] = {}
        for site in self.sites:
            cells = (site.status, _flow(site.before), _flow(site.after), ", ".join(site.fused))
            remarks = tuple(text for text in (site.reason, *site.notes) if text)
            key = (site.role, family(site.weight), site.shape, cells, site.kernel or "", remarks)
            alike.setdefault(key, []).append(site.weight)
        rows, lines = [], []
        for (role, _, _, shown, kernel, remarks), weights in alike.items():
            name = shared_name(weights)
            rows.append((role + f" x{len(weights)}" * (len(weights) > 1), name, *shown, kernel))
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


class Dump:
    """One new folder for one compiled graph on one rank."""

    def __init__(self, parent: str | os.PathLike[str]) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank = torch.distributed.get_rank() if distributed else 0
        stem = f"rank{rank}_graph{compilation.compile_id()}"
        try:
            Path(parent).expanduser().mkdir(parents=True, exist_ok=True)
            for attempt in itertools.count(1):  # an earlier run's folder is never overwritten
                self.folder = Path(parent, stem + f".{attempt}" * (attempt > 1)).expanduser()
                try:
                    self.folder.mkdir()
                    break
                except FileExistsError:
                    continue
        except OSError as error:
            raise OSError(f"cannot write fxprecision's dump to {parent}: {error}") from None
        self._graphs: list[tuple[str, str]] = []

    def write(self, name: str, text: str) -> None:
        (self.folder / re.sub(r"[^\w.-]", "_", name)).write_text(text, encoding="utf-8")

    def graph(self, stage: str, code: str) -> None:
        """Write the graph after `stage`, and its difference from the one before."""
        name = f"{len(self._graphs):02d}_{stage}"
        self.write(f"{name}.py", code)
        if self._graphs:
            last, before = self._graphs[-1]
            lines = (text.splitlines(keepends=True) for text in (before, code))
            diff = difflib.unified_diff(next(lines), next(lines), f"{last}.py", f"{name}.py")
            self.write(f"{name}.diff", "".join(diff))
        self._graphs.append((name, code))

    def report(self, report: Report) -> None:
        header = f"# {report.policy.name!r}, fingerprint {report.policy.fingerprint}\n"
        self.write("policy.yaml", header + yaml.safe_dump(report.policy.to_dict(), sort_keys=False))
        self.write("report.txt", f"{report}\n")
        self.write("report.json", report.to_json())

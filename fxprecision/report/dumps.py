"""Writing what the passes did to a folder."""

import difflib
import itertools
import os
import re
from pathlib import Path

import torch
import yaml

from fxprecision import torch_private
from fxprecision.report.tables import Report


class Dump:
    """One new folder for one compiled graph on one rank."""

    def __init__(self, parent: str | os.PathLike[str]) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank = torch.distributed.get_rank() if distributed else 0
        stem = f"rank{rank}_graph{torch_private.compile_id()}"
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

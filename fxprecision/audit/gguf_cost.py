"""`compare FILE.gguf`: a file's stored values in the place of its checkpoint's."""

import re
from pathlib import Path

import torch
from torch import Tensor

from fxprecision.audit import gguf_file
from fxprecision.audit.gguf_file import BIAS, HEAD, ROUTER, Stored
from fxprecision.errors import InputError
from fxprecision.report.sites import Site

# How far from the checkpoint's a tensor can be, as a share of its norm. One bit loses 0.6.
_FLOATS = {"F32": 0.02, "BF16": 0.02, "F16": 0.02}
_QUANTISED = 0.8


class File:
    """The tensors of a GGUF file, by the site that each belongs to."""

    def __init__(self, path: str) -> None:
        self.name = Path(path).name
        self._stored = {(each.kind, each.layer): each for each in gguf_file.read(path)}
        self._values: dict[str, Tensor] = {}

    def weight(self, site: Site, own: Tensor) -> Tensor:
        """Return the file's values in fp32, in the shape of `own`, which is the checkpoint's."""
        key = (HEAD, None) if site.role == "lm_head" else (ROUTER, _layer(site))
        if key not in self._stored:
            raise InputError(f"{self.name} has no tensor for {site.weight}; is that its original?")
        return self._like(self._stored[key], site.weight, own)

    def bias(self, site: Site, own: Tensor) -> Tensor:
        """As `weight`, for a router's selection bias. llama.cpp adds none that the file lacks."""
        if stored := self._stored.get((BIAS, _layer(site))):
            return self._like(stored, f"the selection bias of {site.module}", own)
        return torch.zeros_like(own)

    def _like(self, stored: Stored, name: str, own: Tensor) -> Tensor:
        if stored.name not in self._values:
            self._values[stored.name] = self._fitted(stored, name, own.detach())
        return self._values[stored.name]

    def _fitted(self, stored: Stored, name: str, own: Tensor) -> Tensor:
        values, found = stored.values().to(own.device), own.to(torch.float32, copy=True)
        other = f"{self.name} was not made from this checkpoint, or its converter changed {name}"
        if stored.kind == HEAD and values.shape[1:] == own.shape[1:]:
            values = values[: len(own)]  # either may have rows that only pad the vocabulary
        elif stored.kind == BIAS and values.numel() == own.numel():
            values = values.view(own.shape)
        elif values.shape != own.shape:
            raise InputError(f"{other}: {stored.name} is {stored.shape}, not {tuple(own.shape)}")
        if stored.type == "F32" and torch.equal(values.to(own.dtype), own):
            return found  # any difference is that of loading the checkpoint in 16 bits
        kept = found[: len(values)]
        error, size = float(torch.dist(values, kept)), float(kept.norm())
        if not error <= _FLOATS.get(stored.type, _QUANTISED) * size:
            raise InputError(
                f"{other}: {stored.name} is further from it than {stored.type} explains"
            )
        kept.copy_(values)
        return found


def _layer(site: Site) -> int | None:
    return int(found[0]) if (found := re.search(r"\b\d+\b", site.module)) else None

"""Reading a Hugging Face checkpoint, to find the routers that loading has rounded."""

import contextlib
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxprecision import torch_private
from fxprecision.ir import dtypes
from fxprecision.passes.context import Context

_WIDE = ("float32", "float64")


class Stored(NamedTuple):
    file: Path
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]


class Unrounded(NamedTuple):
    """A router's weight, and the fp32 values in its checkpoint that it was rounded from."""

    name: str
    weight: Tensor
    values: Tensor
    fits_rule: bool  # whether converting it to its rule's `weight_dtype` can bring them back

    def complaint(self) -> str:
        return (
            f"{self.name} is float32 in the checkpoint, but loading has rounded it. A rule with "
            "weight_dtype: float32, applied with convert_weights=True, reads it again"
        )


def index(folder: str | Path) -> dict[str, Stored]:
    """Describe each tensor in a folder's safetensors files, from their headers alone."""
    import safetensors

    found: dict[str, Stored] = {}
    for path in sorted(Path(folder).glob("*.safetensors")):
        with safetensors.safe_open(path, "numpy") as file:
            slices = {key: file.get_slice(key) for key in list(file.keys())}
            found |= {
                k: Stored(path, s.get_dtype(), tuple(s.get_shape())) for k, s in slices.items()
            }
    return found


def likeness(name: str, shape: Any) -> tuple[Any, ...]:
    """Return what a tensor keeps through the renaming that is done on loading."""
    return tuple(re.findall(r"\b\d+\b", name)), name.rpartition(".")[2], tuple(shape)


def _folder_of(model: nn.Module) -> Path | None:
    """Return where on this machine the model was loaded from. Nothing is downloaded."""
    name = getattr(model, "name_or_path", None)
    if not isinstance(name, str) or not name or Path(name).is_dir():
        return Path(name) if name and isinstance(name, str) else None
    with contextlib.suppress(ImportError, ValueError):  # the name need not be a repository's
        from huggingface_hub import try_to_load_from_cache

        if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
            return Path(config).parent
    return None


def unrounded(model: nn.Module, runs: list[Context]) -> list[Unrounded]:
    """Return the routers whose rule keeps fp32's bits, where loading has dropped those.

    A checkpoint that is all in fp32 was rounded on purpose, unless the rule asks for fp32 weights.
    """
    routers = {
        found.site.weight: (weight, found.rule)
        for run in runs
        for found in run.found
        if found.site.role == "router" and found.rule and found.rule.compute_dtype in _WIDE
        if (weight := run.stored(found.leaf)) is not None and not torch_private.is_wrapper(weight)
    }
    if not routers or (folder := _folder_of(model)) is None:
        return []
    stored, found = index(folder), []
    mixed = any(each.dtype in ("BF16", "F16") for each in stored.values())
    wide = {key: each for key, each in stored.items() if each.dtype == "F32"}
    for name, (weight, rule) in routers.items():
        wants = rule.weight_dtype in _WIDE
        if weight.is_meta or not (wants or (mixed and rule.weight_dtype == "keep")):
            continue
        for key, each in wide.items():
            if each.shape == weight.shape and likeness(key, each.shape) == likeness(
                name, each.shape
            ):
                if _is_rounded(weight.detach().cpu(), values := _read(each.file, key)):
                    can = wants and weight.dtype in dtypes.HALVES
                    found.append(Unrounded(name, weight, values, can))
    return found


def _read(path: Path, key: str) -> Tensor:
    import safetensors

    with safetensors.safe_open(path, "pt") as file:
        return file.get_tensor(key)


def _is_rounded(weight: Tensor, values: Tensor) -> bool:
    rounded = (values.to(half).to(weight.dtype) for half in dtypes.HALVES)
    return not torch.equal(weight.float(), values) and any(torch.equal(weight, r) for r in rounded)

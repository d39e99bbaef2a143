"""The four floating dtypes that a policy can name, and which casts among them lose nothing."""

from collections.abc import Iterable

import torch

BY_NAME = {
    "float64": torch.float64,
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}
_NAMES = {dtype: name for name, dtype in BY_NAME.items()}
FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
HALVES = (torch.bfloat16, torch.float16)
SPELLINGS = {
    **{name: name for name in BY_NAME},
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    "bf16": "bfloat16",
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
}


def name(dtype: torch.dtype) -> str:
    """Return `bfloat16` for `torch.bfloat16`."""
    return _NAMES.get(dtype) or str(dtype)[len("torch.") :]


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether `wide` has every value of `narrow`. bf16 and fp16 do not hold each other."""
    if wide == narrow:
        return True
    if wide == torch.float64:
        return narrow in FLOATS
    return wide == torch.float32 and narrow in HALVES


def roundings(source: torch.dtype, chain: Iterable[torch.dtype]) -> list[torch.dtype]:
    """Return the casts of `chain` that can change a value which starts in `source`."""
    kept: list[torch.dtype] = []
    for target in chain:
        if not holds(target, kept[-1] if kept else source):
            kept.append(target)
    return kept


def fits(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether every value of `tensor` survives a round trip through `dtype`."""
    blocks = tensor.detach().reshape(-1).split(1 << 22)
    return all(bool(((b.to(dtype).to(b.dtype) == b) | b.isnan()).all()) for b in blocks)

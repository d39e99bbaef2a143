"""Recognising a selection bias whose bits were lost before any policy could keep them."""

import torch
from torch import Tensor

from fxprecision._torch import dispatcher
from fxprecision.ir import dtypes
from fxprecision.policy.model import Rule


def was_rounded(bias: Tensor) -> bool:
    """Whether `bias` is 16-bit, or is wider but looks as if it had been.

    Zeros, and the short numbers that people type such as 0.5 or 7, say nothing either way.
    """
    bias = dispatcher.local_shard(bias)
    if bias.is_meta or dispatcher.is_fake(bias) or not bias.untyped_storage().size():
        return bias.dtype in dtypes.HALVES
    with dispatcher.real_tensors():
        bias = bias.detach()
        if bias.dtype in dtypes.HALVES:
            return bool(bias.any())
        typed = (bias.frexp().mantissa * 16).frac().eq(0) | bias.frac().eq(0)
        fits = dtypes.fits(bias, torch.bfloat16) or dtypes.fits(bias, torch.float16)
        return fits and int((~typed).sum()) >= max(2, bias.numel() // 4)


def is_wanted_wide(rule: Rule) -> bool:
    wanted = rule.output_dtype[-1:] if rule.bias_dtype == "logits" else (rule.bias_dtype,)
    return wanted in (("float32",), ("float64",))


def warning(name: str, bias: Tensor, rule: Rule) -> str | None:
    """Say what is wrong, if `rule` wants more bits of the bias than it has left."""
    if not is_wanted_wide(rule) or not was_rounded(bias):
        return None
    return (
        f"the selection bias {name} has already been rounded to 16 bits, as model.to(bfloat16) "
        "does. Reload it from the checkpoint in float32; upcasting it is no repair"
    )

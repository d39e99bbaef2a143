"""Registering ops in the `fxprecision` namespace."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("fxprecision", "FRAGMENT")


def define(
    schema: str,
    compute: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Any:
    """Register an op and return it. `torch.library.custom_op` costs several times more a call.

    An op with a backward rule also gets the overload `inference`, which has none and so skips the
    Python autograd layer: at one token that layer costs more than the router it wraps.
    """
    name, signature = schema.split("(", 1)
    for overload in (name, f"{name}.inference") if backward else (name,):
        _library.define(f"{overload}({signature}", tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(overload, compute, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fxprecision::{overload}", fake, lib=_library)
    if backward:
        torch.library.register_autograd(
            f"fxprecision::{name}", backward, setup_context=save, lib=_library
        )
        _library.impl(f"{name}.inference", torch.library.fallthrough_kernel, "Autograd")
    return getattr(torch.ops.fxprecision, name).default


def cheapest(op: Any) -> Any:
    """Return `op`, or its `inference` overload in eager code with gradients off."""
    full = torch.is_grad_enabled() or torch.compiler.is_compiling()  # a graph may be trained
    return op if full else op.overloadpacket.inference

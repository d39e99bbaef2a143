"""Giving a registered op its rules, and calling it so that every kind of autograd is served."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxprecision import torch_private
from fxprecision.ops.library import RULES, Rules

_eager: dict[Any, Callable[..., Any]] = {}


def _refuse_second_derivative(ctx: Any, *_: Any) -> None:
    raise NotImplementedError(
        "fxprecision's fused log-probs have no second derivative; take them from "
        "fxprecision.linear and log_softmax instead"
    )


def define(
    name: str,
    compute: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None] = lambda ctx, inputs, output: None,
    backward: Callable[..., Any] = _refuse_second_derivative,
) -> Any:
    """Return the op `name`. `backward` may leave out the gradients of trailing arguments."""
    packet = getattr(torch.ops.fxprecision, name)
    op, inference = packet.default, packet.inference
    count = len(torch_private.op_arguments(f"fxprecision::{name}") or ())

    def forward(*arguments: Any) -> Any:
        with torch_private.below_autograd():
            return op(*arguments)

    def padded(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        return (*backward(ctx, *grads), *[None] * count)[:count]

    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError(f"fxprecision's {name} has no forward-mode derivative")

    rules = {"forward": forward, "setup_context": save, "backward": padded, "jvp": jvp}
    members = {"generate_vmap_rule": True} | {key: staticmethod(f) for key, f in rules.items()}
    function: Any = type(f"FxPrecision_{name}", (torch.autograd.Function,), members)

    def under_autograd(plain: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            if torch_private.transforms_active() or (
                torch.is_grad_enabled()
                and any(isinstance(a, Tensor) and a.requires_grad for a in arguments)
            ):
                return function.apply(*arguments, *[None] * (count - len(arguments)))
            return plain(*arguments)

        return call

    RULES[name] = Rules(compute, fake, under_autograd(forward))
    _eager[op] = under_autograd(inference)
    return op


def entry(op: Any) -> Callable[..., Any]:
    """Return the way to call `op`. `torch.func` must meet its autograd rule before the op."""
    return op if torch.compiler.is_compiling() or torch_private.is_proxying() else _eager[op]

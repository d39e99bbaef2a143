"""Giving a registered op its rules, and calling it so that every kind of autograd is served."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxprecision._torch import autograd, dispatcher
from fxprecision._torch.dispatcher import OpOverload
from fxprecision.aliases import Function
from fxprecision.ops.library import RULES, Rules

_eager: dict[OpOverload, Function] = {}


def _refuse_second_derivative(ctx: object, *_: object) -> None:
    raise NotImplementedError(
        "fxprecision's fused log-probs have no second derivative; take them from "
        "fxprecision.linear and log_softmax instead"
    )


def define(
    name: str,
    compute: Function,
    fake: Function,
    save: Callable[..., None] = lambda ctx, inputs, output: None,
    backward: Function = _refuse_second_derivative,
) -> OpOverload:
    """Return the op `name`. `backward` may leave out the gradients of trailing arguments."""
    packet = getattr(torch.ops.fxprecision, name)
    op, inference = packet.default, packet.inference
    count = len(dispatcher.op_arguments(f"fxprecision::{name}") or ())

    def forward(*arguments: object) -> Any:
        with dispatcher.below_autograd():
            return op(*arguments)

    def padded(ctx: object, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return (*backward(ctx, *grads), *[None] * count)[:count]

    def jvp(ctx: object, *tangents: Tensor) -> None:
        raise NotImplementedError(f"fxprecision's {name} has no forward-mode derivative")

    rules: dict[str, Function]
    rules = {"forward": forward, "setup_context": save, "backward": padded, "jvp": jvp}
    members = {"generate_vmap_rule": True} | {key: staticmethod(f) for key, f in rules.items()}
    function: Any = type(f"FxPrecision_{name}", (torch.autograd.Function,), members)

    def under_autograd(plain: Function) -> Function:
        def call(*arguments: object) -> Any:
            if autograd.transforms_active() or (
                torch.is_grad_enabled()
                and any(isinstance(a, Tensor) and a.requires_grad for a in arguments)
            ):
                return function.apply(*arguments, *[None] * (count - len(arguments)))
            return plain(*arguments)

        return call

    RULES[name] = Rules(compute, fake, under_autograd(forward))
    _eager[op] = under_autograd(inference)
    return op


def entry(op: OpOverload) -> Function:
    """Return the way to call `op`. `torch.func` must meet its autograd rule before the op."""
    return op if torch.compiler.is_compiling() or dispatcher.is_proxying() else _eager[op]

"""The ops of the `fxprecision` namespace. Importing this registers them, and imports only torch.

Each op's rules live in a module of its own, which loads on the op's first use. Exported programs
name these schemas: an argument may be added only at the end, and with a default.
"""

import functools
import importlib
from typing import Any, NamedTuple

import torch

from fxprecision.aliases import Function

_HEAD = "Tensor x, Tensor weight, Tensor? bias, Tensor labels"
_MORE = "Tensor? active=None, Tensor? per_token=None"
_SCAN = (
    "Tensor q, Tensor k, Tensor v, Tensor decay, Tensor beta, Tensor? state, Tensor? marks,"
    " bool delta, bool normalises"
)
_SCHEMAS = {
    "cast": ("cast", "(Tensor x, ScalarType dtype) -> Tensor"),
    "linear": ("gemm", "(Tensor x, Tensor weight, Tensor? bias, str spec) -> Tensor"),
    "route": (
        "routing",
        "(Tensor x, Tensor weight, Tensor? bias, Tensor? selection_bias, str spec,"
        " Tensor? given=None) -> (Tensor, Tensor, Tensor)",
    ),
    "begin_call": (
        "replay_ops",
        "(Tensor key, Tensor tokens, int axis, SymInt start, Tensor? later=None) -> Tensor",
    ),
    "given_ids": (
        "replay_ops",
        "(Tensor x, Tensor key, SymInt offset, int k, bool restart, Tensor? call=None) -> Tensor",
    ),
    "steer": (
        "replay_ops",
        "(Tensor own, Tensor given, Tensor key, int slot, Tensor? call=None, SymInt offset=0)"
        " -> Tensor",
    ),
    "scan": ("scan", f"({_SCAN}, ScalarType dtype, str kernel) -> (Tensor, Tensor)"),
    "scan_grad": (
        "scan",
        f"(Tensor grad, Tensor state_grad, {_SCAN}, str kernel)"
        " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    ),
    "checked_labels": ("token_stats", "(Tensor labels, int size, int? ignore_index) -> Tensor"),
    "checked_temperature": ("token_stats", "(Tensor temperature) -> Tensor"),
    "token_stats": ("token_stats", f"({_HEAD}, str spec, {_MORE}) -> Tensor"),
    "token_stats_across": (
        "across_ranks",
        f"({_HEAD}, str spec, Tensor? active, Tensor? per_token, str group, int vocabulary)"
        " -> Tensor",
    ),
    "token_stats_grad": (
        "token_stats",
        f"({_HEAD}, Tensor stats, Tensor grad, bool[] wanted, str spec, {_MORE})"
        " -> (Tensor, Tensor, Tensor)",
    ),
    "total_log_prob": (
        "token_stats",
        f"({_HEAD}, bool[] wanted, str spec, {_MORE}) -> (Tensor, Tensor, Tensor, Tensor)",
    ),
}


class Rules(NamedTuple):
    compute: Function
    fake: Function
    differentiate: Function  # runs the op under autograd


RULES: dict[str, Rules] = {}
_library = torch.library.Library("fxprecision", "FRAGMENT")


def _by_rule(name: str, kind: int, *arguments: object) -> Any:
    if name not in RULES:
        importlib.import_module(f"fxprecision.ops.{_SCHEMAS[name][0]}")
    return RULES[name][kind](*arguments)


def _register(name: str, signature: str) -> None:
    """`torch.library.custom_op` would cost several times more a call.

    The overload `inference` has no autograd rule: at one token that layer of Python costs more
    than the router that it wraps.
    """
    compute, fake, differentiate = (functools.partial(_by_rule, name, kind) for kind in range(3))
    tags = [torch.Tag.pt2_compliant_tag]
    if _SCHEMAS[name][0] == "replay_ops":
        tags.append(torch.Tag.cudagraph_unsafe)  # they run on the host
    for overload in (name, f"{name}.inference"):
        _library.define(overload + signature, tags=tags)
        _library.impl(overload, compute, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fxprecision::{overload}", fake, lib=_library)
    _library.impl(name, differentiate, "Autograd")
    _library.impl(f"{name}.inference", torch.library.fallthrough_kernel, "Autograd")


for _name, (_, _signature) in _SCHEMAS.items():
    _register(_name, _signature)


def _lazily(module: str, function: str) -> Function:
    load = functools.cache(lambda: importlib.import_module(f"fxprecision.body.{module}"))
    return lambda *arguments: getattr(load(), function)(*arguments)


_ENCODED = "(str call, Tensor[] tensors, SymInt[] sizes) -> Tensor[]"
# One ATen op of the body. Autograd has already seen that op, and runs its own backward formula.
_library.define(f"body{_ENCODED}")
_library.impl("body", _lazily("custom_op", "run"), "CompositeExplicitAutograd")
_library.impl("body", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("fxprecision::body", _lazily("custom_op", "fake"), lib=_library)
# One torch call of the body, in an exported program. Autograd and compilers see into it.
_library.define(f"body_call{_ENCODED}")
_library.impl("body_call", _lazily("torch_calls", "run_exported"), "CompositeImplicitAutograd")
_library.define(
    "attention_grad(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor out,"
    " Tensor stats, bool causal, float scale, str kernel) -> (Tensor, Tensor, Tensor)"
)
_library.impl("attention_grad", _lazily("attention", "gradients"), "CompositeExplicitAutograd")
_empty = _lazily("attention", "empty_gradients")
torch.library.register_fake("fxprecision::attention_grad", _empty, lib=_library)
ATTENTION_GRAD = torch.ops.fxprecision.attention_grad.default
BODY, BODY_CALL = torch.ops.fxprecision.body.default, torch.ops.fxprecision.body_call.default

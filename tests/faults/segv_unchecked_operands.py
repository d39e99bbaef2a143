"""Operands that a kernel would read out of bounds. Each must raise, and leave the process alive."""

import sys

import torch

import fxprecision
from fxprecision.ops.functional import _head_spec, _route_spec

torch.manual_seed(0)


r, ops = (lambda *s: torch.randn(*s).bfloat16()), torch.ops.fxprecision


def routing(e, k, g=1, t=1):
    return _route_spec(
        "float32", False, "auto", e, k, g, t, "softmax", False, False, 1.0, torch.float32
    )


head = _head_spec("float32", False, "auto", torch.float32, None, None)


def freed():  # as FSDP and offloading leave a weight between uses
    w = r(16, 128)
    w.untyped_storage().resize_(0)
    fxprecision.linear(r(4, 128), w)


cases = {
    "public linear, weight with freed storage (F.linear raises)": freed,
    "route op, top_k above the weight's rows": lambda: [
        ops.route(r(64, 128), r(4, 128), None, None, routing(4096, 4096)) for _ in range(5)
    ],
    "route op, more groups than rows": lambda: ops.route(
        r(4, 128), r(4, 128), None, None, routing(256, 2, 64, 8)
    ),
    "linear op, routing spec": lambda: ops.linear(r(4, 128), r(16, 128), None, routing(16, 2)),
    "token_stats_grad, K mismatch": lambda: ops.token_stats_grad(
        r(1, 1 << 24),
        r(16, 128),
        None,
        torch.arange(1),
        torch.zeros(4, 1),
        torch.zeros(4, 1),
        [False, True, False],
        head,
    ),
}
for name, call in cases.items():
    try:
        call()
    except (ValueError, RuntimeError) as error:
        print(name, "raises:", error)
    else:
        sys.exit(f"{name}: no error")
sys.exit(0)

"""Calls that kill the process. Each runs in a child; a Python exception is what is expected."""

import os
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
bad = False
for name, call in cases.items():
    sys.stdout.flush()
    if not (pid := os.fork()):
        try:
            call()
        except Exception:
            os._exit(0)
        os._exit(9)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    bad |= code != 0
    print(
        name,
        "- expected an exception, got",
        {0: "an exception", 9: "no error"}.get(code, f"signal {-code}"),
    )
sys.exit(bad)

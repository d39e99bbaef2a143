"""The three ops by which a hosted model's layers reach an engine's cache.

None says which layer calls it: the running pass counts them. So all layers of one kind have the
same graph, and no graph holds a cache or a batch's layout. They have no gradient.
"""

import threading
from typing import Any

import torch
from torch import Tensor

from fxprecision._torch import patches
from fxprecision.aliases import Function


class _Thread(threading.local):
    serving = False  # Dynamo guards on this, and never looks at the pass itself
    current: Any = None  # an `engines.hosted.passes.Pass`


thread = _Thread()
_library = torch.library.Library("fxprecision", "FRAGMENT")


def _define(name: str, signature: str, empty: Function) -> Function:
    def run(*arguments: object) -> Tensor:
        getattr(thread.current, name)(out := empty(*arguments), *arguments)
        return out

    _library.define(f"served_{name}{signature} -> Tensor")
    _library.impl(f"served_{name}", run, "CompositeExplicitAutograd")
    _library.impl(f"served_{name}", torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"fxprecision::served_{name}", empty, lib=_library)
    op = getattr(torch.ops.fxprecision, f"served_{name}").default
    patches.call_directly_from_inductor(op, run)
    return op


# From q [T, H, D], k [T, G, D], v [T, G, E] and spans [1, 1, T, 2], to [T, H, E].
attention = _define(
    "attention",
    "(Tensor q, Tensor k, Tensor v, Tensor spans)",
    lambda q, k, v, _: q.new_empty((*q.shape[:2], v.shape[2])),
)
# From x [T, C] to [count, T, C]: the tokens before each in its own sequence, the oldest first.
earlier = _define(
    "earlier", "(Tensor x, int count)", lambda x, count: x.new_empty((count, *x.shape))
)
# The output of `fxprecision::scan`, for operands of one row.
scan = _define(
    "scan",
    "(Tensor q, Tensor k, Tensor v, Tensor decay, Tensor beta, bool delta, bool normalises,"
    " ScalarType dtype)",
    lambda q, k, v, *rest: v.new_empty(v.shape, dtype=rest[-1]),
)

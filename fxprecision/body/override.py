"""The dispatch mode that puts the table's kernels in the place of ATen's.

It lies below autograd, so each op keeps torch's own backward formula and kernels. It is on only
for the length of one torch call, which `body.torch_calls` makes.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxprecision._torch import dispatcher
from fxprecision._torch.dispatcher import OpOverload
from fxprecision.aliases import Args, Kwargs
from fxprecision.body import custom_op, findings, fusable, table
from fxprecision.body.safe_ops import Safe
from fxprecision.body.table import Row
from fxprecision.kernels.body.reference import without_masked_nan

_ADDS = (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor)
_decomposition_of = functools.cache(dispatcher.decomposition_of)


def _is_traced(args: Args) -> bool:
    return any(isinstance(value, dispatcher.TRACED_TENSORS) for value in args)


class Override(dispatcher.ThreadsOwnMode):
    """Runs ops under the table.

    Args:
        kernel: "auto", "triton", or "torch" for the float64 reference.
        ordered: Whether a matmul may be summing over keys, or an addition be masking scores.
        fuses: Whether the compiler that traces this keeps every rounding, and may see the steps.
    """

    supports_higher_order_operators = True

    def __init__(self, kernel: str, ordered: bool, fuses: bool = False) -> None:
        super().__init__()
        self.kernel, self.ordered, self.fuses = kernel, ordered, fuses

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type[Tensor]], args: Args, kwargs: Kwargs
    ) -> Any:
        for kind in types:
            own = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
            if own and not issubclass(kind, dispatcher.TRACED_TENSORS):
                return NotImplemented  # a DTensor, say, which comes back with its shards
        known = table.info_of(op).verdict
        if known is Safe.MOVES:
            return op(*args, **kwargs)
        # Autograd takes such ops apart, but inference mode does not.
        fused = isinstance(known, Row) and known.name == "norm" and args[0].is_cuda
        if not dispatcher.is_higher_order(op) and not fused and _decomposition_of(op):
            with self:
                return _decomposition_of(op)(*args, **kwargs)  # type: ignore[misc]
        return self.run(op, args, kwargs)

    def run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if self.ordered and op in _ADDS:  # in here, so that autograd still sees a plain addition
            scores = without_masked_nan(*args[:2])
            args = (args[0].copy_(scores) if op is _ADDS[1] else scores, *args[1:])
        verdict = table.judge(op, args, kwargs)
        if self.fuses and (isinstance(verdict, Row) or verdict is Safe.ROUNDS) and _is_traced(args):
            if (result := fusable.decomposed(op, args, kwargs)) is not None:
                return result
        if isinstance(verdict, Row):
            if dispatcher.has_dispatch_mode() or _is_traced(args):
                return custom_op.call(op, self.kernel, self.ordered, args, kwargs)
            return custom_op.compute(verdict, op, self.kernel, self.ordered, args, kwargs)
        if verdict is Safe.ROUNDS and _is_traced(args):
            return custom_op.call(op, custom_op.AS_IS, False, args, kwargs)
        if isinstance(verdict, str):
            self.refuse(dispatcher.op_name(op) or op.name(), verdict)
        return op(*args, **kwargs)

    def refuse(self, name: str, why: str) -> None:
        findings.report(name, why)


class Census(Override):
    """Notes what the table would do to each op, and runs torch's own.

    Attributes:
        rows: The name of the row of each call that our kernels would run.
        refused: The name of each op that cannot be made invariant, and why.
    """

    def __init__(self) -> None:
        super().__init__("torch", False)
        self.rows, self.refused = list[str](), list[tuple[str, str]]()

    def run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        verdict = table.judge(op, args, kwargs)
        if isinstance(verdict, Row):
            self.rows.append(verdict.name)
        elif isinstance(verdict, str):
            self.refuse(dispatcher.op_name(op) or op.name(), verdict)
        with torch.no_grad():
            return op(*args, **kwargs)

    def refuse(self, name: str, why: str) -> None:
        self.refused.append((name, why))

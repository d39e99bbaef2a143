"""Calling the C++ kernel: a spec becomes a C struct once, and a call only passes pointers."""

import ctypes
import struct
from typing import Any

import torch
from torch import Tensor

from fxprecision.ir import dtypes, steps
from fxprecision.ir.spec import Routing, Spec
from fxprecision.ir.steps import COLUMN, FORMULAS, TOKEN, Steps
from fxprecision.kernels import reference
from fxprecision.kernels.cpu import build
from fxprecision.kernels.problem import Named
from fxprecision.kernels.tails.stats import Stats, StatsGrad
from fxprecision.torch_private import empty_on_cpu

_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_pack_call, _pack_softmax = struct.Struct("18Q").pack, struct.Struct("7Q").pack


class _Step(ctypes.Structure):
    _fields_ = (("op", ctypes.c_int), ("source", ctypes.c_int), ("value", ctypes.c_float))


class _Steps(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int), ("items", ctypes.POINTER(_Step)))


class _Plan(ctypes.Structure):
    _fields_ = (
        ("formats", ctypes.c_int * 5),
        ("invariant", ctypes.c_int),
        ("adds", ctypes.c_int),
        ("selection", ctypes.c_int * 5),
        ("fill", ctypes.c_float),
        ("steps", _Steps * 4),
    )


def _encode(chain: Steps, has_column: bool) -> _Steps:
    items = []
    for step in steps.present(chain, has_column):
        value = _FORMATS[dtypes.BY_NAME[step.value]] if step.op == "cast" else step.value
        opcode = build.OPCODES.index(FORMULAS[step.op].opcode)
        source = (None, COLUMN, TOKEN).index(step.reads())
        items.append(_Step(opcode, source, 0.0 if source else value or 0.0))
    return _Steps(len(items), (_Step * len(items))(*items))


class Gemm:
    """The tails store, accumulate and route, for one spec and one set of operand dtypes."""

    name = "C++"

    def __init__(self, spec: Spec, x: Tensor, weight: Tensor, named: Named) -> None:
        self._x_roundings = spec.x_roundings(x.dtype)
        self._w_roundings = spec.w_roundings(weight.dtype)
        x_dtype = [x.dtype, *self._x_roundings][-1]
        w_dtype = [weight.dtype, *self._w_roundings][-1]
        # Two bf16 values share a lane only where both operands are contiguous along K.
        packed = x_dtype == w_dtype == torch.bfloat16 and spec.fp32_terms == 3 and build.packs()
        self.library = build.load(_FORMATS[w_dtype], packed)
        self._turns = not spec.batch_invariant and not packed
        routing = spec.routing or Routing(0)
        self._top_k, self._keep_logits = routing.top_k, routing.keep_logits
        self._out_dtype = dtypes.BY_NAME[spec.out_dtype]
        self._weights_dtype = dtypes.BY_NAME[routing.out_dtype]
        biases = [
            named[n].dtype if n in named else torch.float32 for n in ("bias", "selection_bias")
        ]
        formats = (x_dtype, *biases, self._out_dtype, self._weights_dtype)
        groups = (routing.groups, routing.top_groups, routing.group_top)
        chains = (routing.choice, routing.values or (), routing.final)
        self._plan = _Plan(
            tuple(_FORMATS[dtype] for dtype in formats),
            spec.batch_invariant,
            "into" in named,
            (routing.top_k, *groups, routing.values is None),
            routing.fill,
            (
                _encode(spec.steps, "bias" in named),
                *(_encode(chain, "selection_bias" in named) for chain in chains),
            ),
        )
        self._address, self._entry = ctypes.addressof(self._plan), self.library.fxprecision_run

    def __call__(self, x: Tensor, weight: Tensor, named: Named) -> Any:
        m, n, k = x.shape[0], weight.shape[0], self._top_k
        if not k:
            out = (
                named["into"] if "into" in named else empty_on_cpu((m, n), (n, 1), self._out_dtype)
            )
            self.fill(out.data_ptr(), x, weight, named)
            return out
        n *= self._keep_logits
        weights = empty_on_cpu((m, k), (k, 1), self._weights_dtype)
        ids = empty_on_cpu((m, k), (k, 1), torch.int64)
        logits = empty_on_cpu((m, n), (n or 1, 1), torch.float32)
        self.fill(n and logits.data_ptr(), x, weight, named, weights.data_ptr(), ids.data_ptr())
        if self._out_dtype is not torch.float32:
            logits = logits.to(self._out_dtype)
        return weights, ids, logits

    def _readable(self, matrix: Tensor) -> tuple[Tensor, int, bool]:
        """Return the matrix or a copy, its longer stride, and whether it lies as [K, rows]."""
        stride, step = matrix.stride()
        if step == 1:
            return matrix, stride, False
        if stride == 1 and self._turns:
            return matrix, step, True
        return matrix.contiguous(), matrix.shape[1], False

    def fill(
        self, out: int, x: Tensor, weight: Tensor, named: Named, weights: int = 0, ids: int = 0
    ) -> None:
        if self._x_roundings or self._w_roundings:
            x = reference.rounded(x, self._x_roundings)
            weight = reference.rounded(weight, self._w_roundings)
        x, x_stride, x_turned = self._readable(x)
        weight, w_stride, w_turned = self._readable(weight)
        held, at = [], {}  # a copy must outlive the call
        for name, tensor in named.items():
            held.append((tensor.float() if name == "per_token" else tensor).contiguous())
            at[name] = held[-1].data_ptr()
        call = _pack_call(
            *(self._address, x.data_ptr(), weight.data_ptr()),
            *(at.get("bias", 0), at.get("per_token", 0), out),
            *(x.shape[0], *weight.shape, x_stride, w_stride, x_turned, w_turned),
            *(torch.get_num_threads(), at.get("selection_bias", 0), at.get("given", 0)),
            *(weights, ids),
        )
        if not self._entry(call):
            raise MemoryError("fxprecision's CPU kernel could not allocate its scratch space")


class Softmax:
    """The tails stats and stats_grad: a tile of sums from `Gemm`, then one pass over its rows."""

    name = "C++"

    def __init__(self, tail: str, spec: Spec, x: Tensor, weight: Tensor) -> None:
        self._spec, self._gradient = spec, tail == StatsGrad.name
        self._gemm = Gemm(spec.raw(), x, weight, {})

    def __call__(self, x: Tensor, weight: Tensor, named: Named) -> Any:
        if self._gradient:
            sums = named["sums"] if "sums" in named else self._product(x, weight)
            return StatsGrad().of_sums(self._grad, self._spec, sums, named)
        return Stats().by_tiles(self._product, self._stats, self._spec, x, weight, named)

    def _product(self, x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            return self._gemm(x, weight, {})
        self._gemm.fill(out.data_ptr(), x, weight, {})
        return out

    def _stats(self, logits: Tensor, labels: Tensor) -> Tensor:
        out = logits.new_empty((4, len(logits)))
        self._run(logits.contiguous(), labels, out.data_ptr(), 0)
        return out

    def _grad(self, logits: Tensor, labels: Tensor, factors: Tensor) -> Tensor:
        logits, factors = logits.contiguous(), factors.contiguous()
        self._run(logits, labels, 0, factors.data_ptr())
        return logits

    def _run(self, logits: Tensor, labels: Tensor, stats: int, factors: int) -> None:
        labels = labels.contiguous()
        pointers = (logits.data_ptr(), labels.data_ptr(), stats, factors)
        call = _pack_softmax(*pointers, *logits.shape, torch.get_num_threads())
        self._gemm.library.fxprecision_softmax(call)


def kernel_for(tail: str, spec: Spec, x: Tensor, weight: Tensor, named: Named) -> Gemm | Softmax:
    if tail in (Stats.name, StatsGrad.name):
        return Softmax(tail, spec, x, weight)
    return Gemm(spec, x, weight, named)

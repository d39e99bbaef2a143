"""Calling the sites' C++: a spec becomes a C struct once, and a call only passes pointers."""

import ctypes
import struct
from typing import Any

import torch
from torch import Tensor

from fxprecision._torch.dispatcher import empty_on_cpu
from fxprecision.ir import dtypes, steps
from fxprecision.ir.spec import Routing, Spec
from fxprecision.ir.steps import COLUMN, FORMULAS, TOKEN, Step, Steps
from fxprecision.kernels import reference
from fxprecision.kernels.cpu import build
from fxprecision.kernels.problem import Named, Result
from fxprecision.kernels.tails.stats import Stats, StatsGrad, tiles_of

FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_IDS, _SUMS = torch.int64, torch.float32
_NAMED = ("bias", "per_token", "selection_bias", "given")
_pack_call, _threads = struct.Struct("18Q").pack, torch.get_num_threads


class _Step(ctypes.Structure):
    _fields_ = (("op", ctypes.c_int), ("source", ctypes.c_int), ("value", ctypes.c_float))


class _Steps(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int), ("items", ctypes.POINTER(_Step)))


class _Plan(ctypes.Structure):
    _fields_ = (
        ("formats", ctypes.c_int * 5),
        ("invariant", ctypes.c_int),
        ("adds", ctypes.c_int),
        ("fp32_terms", ctypes.c_int),
        ("selection", ctypes.c_int * 5),
        ("fill", ctypes.c_float),
        ("steps", _Steps * 4),
    )


def _encode(chain: Steps, has_column: bool) -> _Steps:
    items = []
    for step in steps.present(chain, has_column):
        value = FORMATS[dtypes.BY_NAME[step.value]] if step.op == "cast" else step.value
        opcode = build.OPCODES.index(FORMULAS[step.op].opcode)
        source = (None, COLUMN, TOKEN).index(step.reads())
        items.append(_Step(opcode, source, 0.0 if source else value or 0.0))
    return _Steps(len(items), (_Step * len(items))(*items))


def contiguous(named: Named) -> Named:
    """Return the named operands as the C++ reads them."""
    return {k: (t.float() if k == "per_token" else t).contiguous() for k, t in named.items()}


def addresses(named: Named, names: tuple[str, ...]) -> list[int]:
    return [named[name].data_ptr() if name in named else 0 for name in names]


def plain_plan(operands: torch.dtype, bias: torch.dtype | None, out: torch.dtype) -> _Plan:
    """Return the plan of a batch-invariant GEMM with no step but perhaps a bias."""
    formats = tuple(FORMATS[dtype] for dtype in (operands, bias or out, out, out, out))
    return _Plan(formats, True, False, 3, steps=(_encode((steps.BIAS,), bias is not None),))


class Gemm:
    """The tails store, accumulate and route, for one spec and one set of operand dtypes."""

    name = "C++"

    def __init__(self, spec: Spec, x: Tensor, weight: Tensor, named: Named) -> None:
        self._x_roundings = spec.x_roundings(x.dtype)
        self._w_roundings = spec.w_roundings(weight.dtype)
        self._rounds = bool(self._x_roundings or self._w_roundings)
        x_dtype = [x.dtype, *self._x_roundings][-1]
        w_dtype = [weight.dtype, *self._w_roundings][-1]
        # Two bf16 values share a lane only where both operands are contiguous along K.
        packed = x_dtype == w_dtype == torch.bfloat16 and spec.fp32_terms == 3 and build.packs()
        self.library = build.load(FORMATS[w_dtype], packed)
        self._turns = not spec.batch_invariant and not packed
        routing = spec.routing or Routing(0)
        self._top_k, self._keep_logits = routing.top_k, routing.keep_logits
        self._out_dtype = dtypes.BY_NAME[spec.out_dtype]
        self._weights_dtype = dtypes.BY_NAME[routing.out_dtype]
        biases = [named[n].dtype if n in named else _SUMS for n in ("bias", "selection_bias")]
        formats = (x_dtype, *biases, self._out_dtype, self._weights_dtype)
        groups = (routing.groups, routing.top_groups, routing.group_top)
        chains = (routing.choice, routing.values or (), routing.final)
        self._plan = _Plan(
            tuple(FORMATS[dtype] for dtype in formats),
            spec.batch_invariant,
            "into" in named,
            spec.fp32_terms if spec.has_coarse_gradient() else 3,
            (routing.top_k, *groups, routing.values is None),
            routing.fill,
            (
                _encode(spec.steps, "bias" in named),
                *(_encode(chain, "selection_bias" in named) for chain in chains),
            ),
        )
        self.plan, self._entry = ctypes.addressof(self._plan), self.library.fxprecision_run

    def __call__(self, x: Tensor, weight: Tensor, named: Named, out: Tensor | None = None) -> Any:
        """Run on x [M, K] and weight [N, K]. A contiguous `out` [M, N] takes the result.

        At one token this Python costs more than the arithmetic, so it is all in one function.
        """
        if self._rounds:
            x = reference.rounded(x, self._x_roundings)
            weight = reference.rounded(weight, self._w_roundings)
        (m, k), n, top_k = x.shape, weight.shape[0], self._top_k
        (x_stride, x_turned), (w_stride, w_turned) = x.stride(), weight.stride()
        if x_turned != 1 or w_turned != 1:
            x, x_stride, x_turned = self._readable(x)
            weight, w_stride, w_turned = self._readable(weight)
        else:
            x_turned = w_turned = 0
        bias = per_token = selection_bias = given = weights_at = ids_at = 0
        if named:
            out, held = named.get("into", out), contiguous(named)  # a copy must outlive the call
            bias, per_token, selection_bias, given = addresses(held, _NAMED)
        if top_k:
            shape, strides = (m, top_k), (top_k, 1)
            weights = empty_on_cpu(shape, strides, self._weights_dtype)
            ids = empty_on_cpu(shape, strides, _IDS)
            weights_at, ids_at, width = weights.data_ptr(), ids.data_ptr(), n * self._keep_logits
            out = empty_on_cpu((m, width), (width or 1, 1), _SUMS)
        elif out is None:
            out = empty_on_cpu((m, n), (n, 1), self._out_dtype)
        call = _pack_call(
            self.plan, x.data_ptr(), weight.data_ptr(), bias, per_token, out.data_ptr(),
            m, n, k, x_stride, w_stride, x_turned, w_turned,
            _threads(), selection_bias, given, weights_at, ids_at,
        )  # fmt: skip
        if not self._entry(call):
            raise MemoryError("fxprecision's CPU kernel could not allocate its scratch space")
        if not top_k:
            return out
        return weights, ids, out if self._out_dtype is _SUMS else out.to(self._out_dtype)

    def _readable(self, matrix: Tensor) -> tuple[Tensor, int, bool]:
        """Return the matrix or a copy, its longer stride, and whether it lies as [K, rows]."""
        stride, step = matrix.stride()
        if step == 1:
            return matrix, stride, False
        if stride == 1 and self._turns:
            return matrix, step, True
        return matrix.contiguous(), matrix.shape[1], False


_PER_ROW = ("per_token", "labels", "states")


def _words(*values: int) -> bytes:
    return struct.pack(f"{len(values)}Q", *values)


class Softmax:
    """The tails stats and stats_grad: a tile of sums from the GEMM, then a pass over its rows."""

    name, tails = "C++", (Stats.name, StatsGrad.name)

    def __init__(self, tail: str, spec: Spec, x: Tensor, weight: Tensor, named: Named) -> None:
        self._spec, self._gradient = spec, tail == StatsGrad.name
        self._gemm = Gemm(spec.raw(), x, weight, {})
        rounding = () if spec.out_dtype == "float32" else (Step("cast", spec.out_dtype),)
        self._epilogue = Gemm(spec.replace(steps=(*spec.steps, *rounding)), x, weight, named)

    def __call__(self, x: Tensor, weight: Tensor, named: Named) -> Result:
        if not self._gradient:
            return self._stats(x, weight, named)
        sums = named["sums"] if "sums" in named else self._matmul(x, weight)
        return StatsGrad().of_sums(self._grad, self._spec, sums, named)

    def _matmul(self, x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None or out.is_contiguous():
            return self._gemm(x, weight, {}, out)
        return out.copy_(self._gemm(x, weight, {}))

    def _stats(self, x: Tensor, weight: Tensor, named: Named) -> Tensor:
        states = x.new_zeros((len(x), 4), dtype=torch.float64)  # `Running` in softmax.h
        states[:, 0] = torch.finfo(torch.float32).min
        held = contiguous({k: v for k, v in named.items() if k != "keep"} | {"states": states})
        for rows, span, sums in tiles_of(self._matmul, x, weight, named.get("keep")):
            own = {name: held[name][rows] for name in _PER_ROW if name in held}
            pointers = (sums.data_ptr(), *addresses(held, ("bias",)), *addresses(own, _PER_ROW))
            sizes = (*sums.shape, sums.stride(0), span.start, torch.get_num_threads())
            self._gemm.library.fxprecision_fold(_words(self._epilogue.plan, *pointers, *sizes))
        out = x.new_empty((4, len(x)), dtype=torch.float32)
        call = _words(states.data_ptr(), out.data_ptr(), len(x), self._spec.entropy)
        self._gemm.library.fxprecision_stats(call)
        return out

    def _grad(self, logits: Tensor, labels: Tensor, factors: Tensor) -> Tensor:
        logits, labels, factors = logits.contiguous(), labels.contiguous(), factors.contiguous()
        pointers = (logits.data_ptr(), labels.data_ptr(), factors.data_ptr())
        self._gemm.library.fxprecision_logit_grad(_words(*pointers, *logits.shape, _threads()))
        return logits

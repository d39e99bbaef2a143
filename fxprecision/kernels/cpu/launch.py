"""Calling the C++ kernel: a spec becomes a C struct once, and a call only passes pointers."""

import ctypes
import struct

import torch
from torch import Tensor

from fxprecision.ir import dtypes
from fxprecision.ir.spec import Routing, Spec, Steps
from fxprecision.ir.steps import FORMULAS
from fxprecision.kernels import reference
from fxprecision.kernels.cpu import build
from fxprecision.torch_private import empty_on_cpu

FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_OPS = list(FORMULAS)  # in the order of `enum Op` in epilogue.h
_pack_call, _pack_softmax = struct.Struct("14Q").pack, struct.Struct("7Q").pack


class _Step(ctypes.Structure):
    _fields_ = (("op", ctypes.c_int), ("value", ctypes.c_float))


class _Steps(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int), ("items", ctypes.POINTER(_Step)))


class _Plan(ctypes.Structure):
    _fields_ = (
        ("formats", ctypes.c_int * 5),
        ("invariant", ctypes.c_int),
        ("selection", ctypes.c_int * 5),
        ("fill", ctypes.c_float),
        ("steps", _Steps * 4),
    )


def _encode(steps: Steps) -> _Steps:
    items = [
        _Step(_OPS.index(op), FORMATS[dtypes.BY_NAME[value]] if op == "cast" else value or 0.0)
        for op, value in steps
    ]
    return _Steps(len(items), (_Step * len(items))(*items))


def _library(spec: Spec, x: Tensor, weight: Tensor) -> ctypes.CDLL:
    x_dtype = [x.dtype, *spec.x_roundings(x.dtype)][-1]
    w_dtype = [weight.dtype, *spec.w_roundings(weight.dtype)][-1]
    return build.load(FORMATS[w_dtype], x_dtype == w_dtype == torch.bfloat16)


class CpuKernel:
    """The kernel for one spec and one set of operand dtypes."""

    def __init__(self, spec: Spec, x: Tensor, weight: Tensor, *biases: Tensor | None) -> None:
        self._x_roundings = spec.x_roundings(x.dtype)
        self._w_roundings = spec.w_roundings(weight.dtype)
        routing = spec.routing or Routing(0)
        self._top_k, self._keep_logits = routing.top_k, routing.keep_logits
        self._out_dtype = dtypes.BY_NAME[spec.out_dtype]
        self._weights_dtype = dtypes.BY_NAME[routing.out_dtype]
        self._entry = _library(spec, x, weight).fxprecision_run
        bias_dtypes = [torch.float32 if b is None else b.dtype for b in (*biases, None)[:2]]
        x_dtype = [x.dtype, *self._x_roundings][-1]
        formats = (x_dtype, *bias_dtypes, self._out_dtype, self._weights_dtype)
        groups = (routing.groups, routing.top_groups, routing.group_top)
        chains = (spec.steps, routing.choice, routing.values or (), routing.final)
        self._plan = _Plan(
            tuple(FORMATS[dtype] for dtype in formats),
            spec.batch_invariant,
            (routing.top_k, *groups, routing.values is None),
            routing.fill,
            tuple(map(_encode, chains)),
        )
        self._address = ctypes.addressof(self._plan)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        n = weight.shape[0]
        out = empty_on_cpu((x.shape[0], n), (n, 1), self._out_dtype)
        self._run(x, weight, bias, out.data_ptr(), (0, 0, 0))
        return out

    def route(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, selection_bias: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        m, k = x.shape[0], self._top_k
        n = weight.shape[0] if self._keep_logits else 0
        shape, strides = (m, k), (k, 1)
        weights = empty_on_cpu(shape, strides, self._weights_dtype)
        ids = empty_on_cpu(shape, strides, torch.int64)
        logits = empty_on_cpu((m, n), (n or 1, 1), torch.float32)
        shift = 0
        if selection_bias is not None:
            selection_bias = selection_bias.contiguous()
            shift = selection_bias.data_ptr()
        routed = (shift, weights.data_ptr(), ids.data_ptr())
        self._run(x, weight, bias, logits.data_ptr() if n else 0, routed)
        if self._out_dtype is not torch.float32:
            logits = logits.to(self._out_dtype)
        return weights, ids, logits

    def _run(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: int, routed: tuple[int, int, int]
    ) -> None:
        if self._x_roundings or self._w_roundings:
            x = reference.rounded(x, self._x_roundings)
            weight = reference.rounded(weight, self._w_roundings)
        (m, k), (x_stride, x_step), (w_stride, w_step) = x.shape, x.stride(), weight.stride()
        if x_step != 1:
            x, x_stride = x.contiguous(), k
        if w_step != 1:
            weight, w_stride = weight.contiguous(), k
        if bias is not None:
            bias = bias.contiguous()
        call = _pack_call(
            self._address,
            x.data_ptr(),
            weight.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            out,
            m,
            weight.shape[0],
            k,
            x_stride,
            w_stride,
            torch.get_num_threads(),
            *routed,
        )
        if not self._entry(call):
            raise MemoryError("fxprecision's CPU kernel could not allocate its scratch space")


class CpuSoftmax:
    """The two row functions of `softmax_stats`, each as one pass over a tile of fp32 logits."""

    def __init__(self, spec: Spec, x: Tensor, weight: Tensor) -> None:
        self._entry = _library(spec, x, weight).fxprecision_softmax

    def stats(self, logits: Tensor, labels: Tensor) -> Tensor:
        out = logits.new_empty((4, len(logits)))
        self._run(logits.contiguous(), labels, out.data_ptr(), 0)
        return out

    def grad(self, logits: Tensor, labels: Tensor, factors: Tensor) -> Tensor:
        logits, factors = logits.contiguous(), factors.contiguous()
        self._run(logits, labels, 0, factors.data_ptr())
        return logits

    def _run(self, logits: Tensor, labels: Tensor, stats: int, factors: int) -> None:
        labels = labels.to(torch.int64).contiguous()
        pointers = (logits.data_ptr(), labels.data_ptr(), stats, factors)
        self._entry(_pack_softmax(*pointers, *logits.shape, torch.get_num_threads()))

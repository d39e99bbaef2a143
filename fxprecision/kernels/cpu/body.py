"""Calling the body's C++ kernels. `kernels.body.reference` says what each computes."""

import ctypes
import functools
import struct
from collections.abc import Callable

import torch
from torch import Tensor

from fxprecision._torch.dispatcher import empty_on_cpu
from fxprecision.aliases import Function
from fxprecision.kernels.body.reference import Reference
from fxprecision.kernels.cpu import build
from fxprecision.kernels.cpu.launch import FORMATS, plain_plan

_NO_MASK, _CAUSAL, _BOOLEAN, _ADDED = range(4)  # `MaskKind` in attention.h
_threads = torch.get_num_threads


def _rows(m: int, n: int, dtype: torch.dtype) -> Tensor:
    return empty_on_cpu((m, n), (n, 1), dtype)


def _run(entry: Callable[[bytes], int], layout: str, *words: float) -> None:
    if not entry(struct.pack(layout, *words)):
        raise MemoryError("fxprecision's CPU kernel could not allocate its scratch space")


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _readable(weight: Tensor) -> tuple[Tensor, int, int, bool]:
    """Return [..., N, K] or a copy, its strides between matrices and within, and if turned."""
    *outer, row, step = weight.stride()
    if step != 1 and row != 1:
        return _readable(weight.clone(memory_format=torch.contiguous_format))
    return weight, outer[0] if outer else 0, row if step == 1 else step, step != 1


class CpuKernels(Reference):
    """Libraries are built on first use, one for each dtype of the operands."""

    name, wide = "C++", torch.float32

    def __init__(self) -> None:
        self._library = functools.cache(lambda dtype: build.load(FORMATS[dtype], False, "body"))
        self._gemm = functools.cache(self._load_gemm)
        self._library(torch.float32)  # every model needs this one, and it tries the compiler

    @staticmethod
    def _load_gemm(
        dtype: torch.dtype, bias: torch.dtype | None, out: torch.dtype
    ) -> tuple[Function, int, object]:
        library = build.load(FORMATS[dtype], dtype == torch.bfloat16 and build.packs())
        plan = plain_plan(dtype, bias, out)
        return library.fxprecision_groups, ctypes.addressof(plan), plan

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        return self._groups(x, weight, None if bias is None else bias.contiguous(), None, dtype)

    def grouped(self, x: Tensor, weight: Tensor, ends: Tensor | None, dtype: torch.dtype) -> Tensor:
        return self._groups(x, weight, None, None if ends is None else ends.contiguous(), dtype)

    def _groups(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        ends: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        count = len(weight) if weight.dim() == 3 else 1
        entry, plan, _ = self._gemm(x.dtype, None if bias is None else bias.dtype, dtype)
        (m, k), n, (x_stride, step) = x.shape, weight.shape[-2], x.stride()
        if step != 1:
            x, x_stride = x.contiguous(), k
        weight, *layout = _readable(weight)
        out = _rows(m, n, dtype)
        pointers = (x.data_ptr(), weight.data_ptr(), _address(bias), _address(ends), out.data_ptr())
        _run(entry, "15Q", plan, *pointers, count, m, n, k, x_stride, *layout, _threads())
        return out

    def ordered(self, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        x, (weight, *layout) = x.contiguous(), _readable(weight)
        (batch, m, k), n = x.shape, weight.shape[1]
        out = x.new_empty((batch, m, n), dtype=dtype)
        words = (x.data_ptr(), weight.data_ptr(), out.data_ptr(), batch, m, n, k, *layout)
        _run(self._library(x.dtype).fxprecision_ordered, "12Q", *words, FORMATS[dtype], _threads())
        return out

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | bool, scale: float, out: Tensor
    ) -> Tensor:
        if isinstance(mask, bool):
            kind, mask = _CAUSAL if mask else _NO_MASK, q
        else:
            kind = _BOOLEAN if mask.dtype == torch.bool else _ADDED + FORMATS[mask.dtype]
        words: list[int] = []
        for tensor in (q, k, v, mask, out):
            words += (tensor.data_ptr(), *tensor.stride()[:3])
        (batch, heads, queries, depth), (_, key_heads, keys, width) = q.shape, v.shape
        words += (batch, key_heads, heads // key_heads, queries, keys, depth, width, kind)
        _run(self._library(q.dtype).fxprecision_attention, "29Qd", *words, _threads(), scale)
        return out

    def sum(self, x: Tensor, divisor: int, dtype: torch.dtype) -> Tensor:
        outer, n, inner = x.shape
        out = _rows(outer, inner, dtype)
        words = (x.data_ptr(), out.data_ptr(), outer, n, inner, divisor, FORMATS[dtype])
        _run(self._library(x.dtype).fxprecision_sum, "8Q", *words, _threads())
        return out

    def softmax(self, x: Tensor, safe: bool, dtype: torch.dtype) -> Tensor:
        m, n = x.shape
        out = _rows(m, n, dtype)
        words = (x.data_ptr(), out.data_ptr(), m, n, safe, FORMATS[dtype])
        _run(self._library(x.dtype).fxprecision_softmax, "7Q", *words, _threads())
        return out

    def norm(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centres: bool
    ) -> tuple[Tensor, Tensor]:
        m, n = x.shape
        out, stats = _rows(m, n, x.dtype), _rows(m, 2, torch.float32)
        words = (*map(_address, (x, weight, bias, out, stats)), m, n, centres)
        _run(self._library(x.dtype).fxprecision_norm, "9Qd", *words, _threads(), eps)
        return out, stats

    def lookup(self, x: Tensor, table: Tensor) -> Tensor:
        m, n = x.shape
        out = _rows(m, n, x.dtype)
        words = (x.data_ptr(), table.data_ptr(), out.data_ptr(), m, n, x.stride(0))
        _run(self._library(x.dtype).fxprecision_lookup, "7Q", *words, _threads())
        return out

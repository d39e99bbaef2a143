"""Calling the body's C++ kernels. `kernels.body.reference` says what each computes."""

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fxprecision._torch.dispatcher import cpu_attention_grad, empty_on_cpu
from fxprecision.aliases import Function
from fxprecision.kernels.body.pages import Pages
from fxprecision.kernels.body.recurrence import Operands, Rule, empty_gradients
from fxprecision.kernels.body.reference import Reference, are_spans, spans_as_mask
from fxprecision.kernels.cpu import build
from fxprecision.kernels.cpu.launch import FORMATS, plain_plan

_NO_MASK, _CAUSAL, _SPANS, _BOOLEAN, _ADDED = range(5)  # `MaskKind` in attention.h
_QUERIES = 256  # at once, in a backward pass whose mask must be written out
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


def _once(mask: Tensor) -> Tensor:
    """Undo the broadcast of a mask over its batch and its heads."""
    return mask[: len(mask) if mask.stride(0) else 1, : mask.shape[1] if mask.stride(1) else 1]


def _bias(mask: Tensor, q: Tensor) -> Tensor:
    return _once(mask).to(q.dtype).log_() if mask.dtype == torch.bool else _once(mask)


def _grad_of_spans(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    stats: Tensor,
    spans: Tensor,
    scale: float,
) -> list[Tensor]:
    """Take a few queries at a time, with only the keys that those can see."""
    sums = [torch.zeros_like(q), *(torch.zeros_like(t, dtype=torch.float32) for t in (k, v))]
    for row, start in itertools.product(range(len(q)), range(0, q.shape[2], _QUERIES)):
        queries = slice(row, row + 1), slice(None), slice(start, start + _QUERIES)
        own = _once(spans[queries])
        first, stop = max(0, int(own[..., 0].min())), min(k.shape[2], int(own[..., 1].max()))
        if first < stop:
            keys, bias = (
                (*queries[:2], slice(first, stop)),
                _bias(spans_as_mask(own, first, stop), q),
            )
            parts = grad[queries], q[queries], k[keys], v[keys], out[queries], stats[queries]
            found = cpu_attention_grad(*parts, 0.0, False, attn_mask=bias, scale=scale)
            for total, place, part in zip(sums, (queries, keys, keys), found, strict=True):
                total[place] += part
    return sums


def _scan_words(given: Operands, delta: bool) -> list[int]:
    """Return a `ScanCall` of scan.h."""
    words = [word for x in given[:3] for word in (x.data_ptr(), *x.stride()[:3])]
    (batch, tokens, groups, depth), (_, _, heads, width) = given.q.shape, given.v.shape
    sizes = batch, tokens, groups, heads, depth, width, given.decay.shape[3]
    return [*words, *map(_address, given[3:]), *sizes, delta, _threads()]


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
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | bool,
        scale: float,
        out: Tensor,
        stats: Tensor | None = None,
    ) -> Tensor:
        if isinstance(mask, bool):
            kind, mask = _CAUSAL if mask else _NO_MASK, q
        elif are_spans(mask):
            kind = _SPANS
        else:
            kind = _BOOLEAN if mask.dtype == torch.bool else _ADDED + FORMATS[mask.dtype]
        words: list[int] = []
        for tensor in (q, k, v, mask, out):
            words += (tensor.data_ptr(), *tensor.stride()[:3])
        (batch, heads, queries, depth), (_, key_heads, keys, width) = q.shape, v.shape
        words += (
            _address(stats),
            batch,
            key_heads,
            heads // key_heads,
            queries,
            keys,
            depth,
            width,
            kind,
        )
        _run(self._library(q.dtype).fxprecision_attention, "30Qd", *words, _threads(), scale)
        return out

    def paged_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        spans: Tensor,
        window: int,
        pages: Pages,
        scale: float,
        out: Tensor,
    ) -> Tensor:
        (tokens, heads, depth), (_, size, key_heads, width) = q.shape, pages.values.shape
        words: list[int] = []
        for tensor in (q, k, v, out):
            words += (tensor.data_ptr(), 0, tensor.stride(1), tensor.stride(0))
        for tensor in (pages.keys, pages.values):
            words += (tensor.data_ptr(), tensor.stride(0), tensor.stride(2), tensor.stride(1))
        words += map(_address, (spans, pages.table, pages.starts, pages.slots))
        words += (tokens, len(pages.starts) - 1, pages.table.stride(0), size, pages.longest)
        words += (key_heads, heads // key_heads, depth, width, _threads())
        _run(self._library(q.dtype).fxprecision_paged_attention, "38Qd", *words, scale)
        return out

    def attention_grad(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | bool,
        scale: float,
        out: Tensor,
        stats: Tensor,
        grad: Tensor,
        into: tuple[Tensor, ...],
    ) -> tuple[Tensor, ...]:
        """torch's own kernel, on our result and statistics. It takes only heads of one width."""
        width = max(q.shape[3], v.shape[3])
        grad, q, k, v, out = (
            t if t.shape[3] == width else F.pad(t, (0, width - t.shape[3]))
            for t in (grad, q, k, v, out)
        )
        operands = grad, q, k, v, out, stats
        if isinstance(mask, bool):
            found = cpu_attention_grad(*operands, 0.0, mask, scale=scale)
        elif are_spans(mask):
            found = _grad_of_spans(*operands, mask, scale)
        else:
            found = cpu_attention_grad(*operands, 0.0, False, attn_mask=_bias(mask, q), scale=scale)
        return tuple(t.copy_(own[..., : t.shape[3]]) for t, own in zip(into, found, strict=True))

    def scan(self, given: Operands, marks: Tensor | None, rule: Rule) -> tuple[Tensor, ...]:
        final = torch.empty_like(given.state)
        return self._scan(given, None, marks, rule, final), final

    def scan_in_place(self, given: Operands, slots: Tensor, marks: Tensor, rule: Rule) -> Tensor:
        return self._scan(given, slots, marks, rule, given.state)

    def _scan(
        self, given: Operands, slots: Tensor | None, marks: Tensor | None, rule: Rule, final: Tensor
    ) -> Tensor:
        out = given.v.new_empty(given.v.shape, dtype=rule.dtype)
        words = *_scan_words(given, rule.delta), *map(_address, (marks, out, final, slots))
        entry = self._library(given.v.dtype).fxprecision_scan
        _run(entry, "31Q", *words, final.stride(0), rule.normalises, FORMATS[rule.dtype])
        return out

    def scan_grad(
        self, given: Operands, grad: Tensor, state_grad: Tensor, delta: bool
    ) -> tuple[Tensor, ...]:
        found = tuple(x.zero_() for x in empty_gradients(given))
        words = *_scan_words(given, delta), *map(_address, (grad, state_grad, *found))
        _run(self._library(torch.float32).fxprecision_scan_grad, "32Q", *words)
        return found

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

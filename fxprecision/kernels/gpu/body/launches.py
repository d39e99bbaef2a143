"""The body's kernels on Triton: tiles and launches. `kernels.body.reference` defines each."""

import functools

import torch
from torch import Tensor

from fxprecision.aliases import Args, JITFunction
from fxprecision.ir import dtypes
from fxprecision.ir.spec import Spec
from fxprecision.kernels import dispatch
from fxprecision.kernels import problem as problems
from fxprecision.kernels.body.pages import Pages
from fxprecision.kernels.body.recurrence import CHUNK, Operands, Rule
from fxprecision.kernels.body.reference import GRID_BITS, WIDEST_NORM, Reference, are_spans
from fxprecision.kernels.gpu import tiles
from fxprecision.kernels.gpu.body import (
    attention,
    attention_grad,
    matmuls,
    paged,
    rows,
    scan_launches,
)
from fxprecision.kernels.gpu.hardware import Gpu
from fxprecision.kernels.gpu.launch import Launch
from fxprecision.kernels.problem import IN_ROWS, Problem, bucket, power_of_two, round_up

_MOST_PARTS = 1 << 18  # segments' states in one call. Rows beyond that fill the GPU by themselves


@functools.cache
def gemm_spec(dtype: torch.dtype) -> Spec:
    return Spec(out_dtype=dtypes.name(dtype), batch_invariant=True, kernel="triton", role="body")


@functools.lru_cache(maxsize=1024)
def _group_tile(m: int, n: int, k: int, dtype: torch.dtype, gpu: Gpu) -> tiles.Tile:
    """Return one of the plain GEMM's own tiles, which all add in one order."""
    problem = Problem(gemm_spec(dtype), "store", m, n, k, dtype, dtype, IN_ROWS, IN_ROWS)
    return tiles.unsplit(problem, gpu)


def _grid_bits(n: int) -> int:
    return min(GRID_BITS, 62 - n.bit_length())


def _cdiv(n: int, unit: int) -> int:
    return -(-n // unit)


def _strides(*tensors: Tensor) -> tuple[int, ...]:
    return tuple(stride for tensor in tensors for stride in tensor.stride()[:3])


def device_of(launch: Launch) -> torch.device:
    return next(value.device for value in launch.arguments if isinstance(value, Tensor))


class TritonKernels(Reference):
    """Nothing here waits for the device, so every call can be captured in a CUDA graph."""

    name, wide = "Triton", torch.float32

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def start(self, launch: Launch) -> None:
        if (device := device_of(launch)).type == "cuda":
            with torch.cuda.device(device):
                launch.through_the_jit()
        else:
            launch.through_the_jit()

    def _launch(
        self,
        kernel: JITFunction,
        grid: tuple[int, int],
        *arguments: object,
        warps: int = 4,
        stages: int = 1,
    ) -> None:
        # Contraction into FMAs depends on a kernel's code, and so would the bits.
        options = {"enable_fp_fusion": False, "num_warps": warps, "num_stages": stages}
        if self._gpu.generation():  # unless told its true limit, ptxas spills to fit more programs
            options["maxnreg"] = min(255, 65536 // (warps * self._gpu.lanes))
        self.start(Launch(kernel, grid, arguments, options))

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        text = dispatch.encode(gemm_spec(dtype))
        return dispatch.run("store", text, problems.with_plain_rows(x), weight, bias=bias)

    def grouped(self, x: Tensor, weight: Tensor, ends: Tensor | None, dtype: torch.dtype) -> Tensor:
        return self.grouped_by(self.group_tile(x, weight), x, weight, ends, dtype)

    def group_tile(self, x: Tensor, weight: Tensor) -> tiles.Tile:
        (m, k), (groups, n, _) = x.shape, weight.shape
        everything = power_of_two(n * min(m, groups))  # the columns that are at work together
        return _group_tile(bucket(_cdiv(m, groups)), everything, k, x.dtype, self._gpu)

    def grouped_by(
        self, tile: tiles.Tile, x: Tensor, weight: Tensor, ends: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        x, (m, k), (groups, n, _) = problems.with_plain_rows(x), x.shape, weight.shape
        out = x.new_empty((m, n), dtype=dtype)
        down = groups * _cdiv(m // groups, tile.m)
        if ends is not None:  # each group may end in part of a tile
            ends, down = ends.contiguous(), min(m, m // tile.m + groups + 1)
        self._launch(
            matmuls.grouped, (down, _cdiv(n, tile.n)),
            x, weight, ends, out, m, n, k, groups, x.stride(0), *weight.stride(),
            tile.m, tile.n, tile.k, tile.flush, tile.weight_first, k % tile.k != 0,
            0 if ends is None else power_of_two(groups + 1),
            warps=tile.warps, stages=tile.stages,
        )  # fmt: skip
        return out

    def ordered(self, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        (batch, m, k), n = x.shape, weight.shape[1]
        out, height = x.new_empty((batch, m, n), dtype=dtype), 16 if m <= 16 else 64
        self._launch(
            matmuls.ordered, (batch * _cdiv(m, height) * _cdiv(n, 64), 1),
            x.contiguous(), weight, out, m, n, k, *weight.stride(), height, 64, 16,
            warps=4 if m <= 16 else 8, stages=2,
        )  # fmt: skip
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
        (batch, heads, queries, depth), (_, key_heads, keys, width) = q.shape, v.shape
        lanes, group = [max(16, power_of_two(size)) for size in (depth, width)], heads // key_heads
        height, block, warps, stages = self._attention_tile(max(lanes), q.dtype)
        masking: Args = (None, None, None)
        strides: tuple[int, ...] = (0, 0, 0)
        if isinstance(mask, Tensor):
            aligned, bounds = self._bounded(mask)
            firsts, order = bounds[..., 0].expand(batch, heads, queries), None
            if queries * group > height:
                order = (firsts[:, 0] % block).argsort(stable=True).contiguous()
            masking, strides = (aligned, bounds, order), tuple(s // 2 for s in firsts.stride())
        down, segments = _cdiv(queries * group, height), _cdiv(keys, attention.SEGMENT.value)

        def launch(parts: Tensor | None, careful: bool) -> None:
            self._launch(
                attention.attention, (batch * key_heads * down, 1 if parts is None else segments),
                q, k, v, out, stats, parts, *masking, key_heads, group, queries, keys,
                int(mask is True), float(scale), *_strides(q, k, v, out), *strides,
                depth, lanes[0], width, lanes[1], height, block, careful,
                warps=warps, stages=1 if careful else stages,
            )  # fmt: skip

        if down == 1 and segments > 1:  # so few queries would leave most of the GPU idle
            count = batch * heads * queries
            parts = q.new_empty((count, segments, lanes[1] + 16), dtype=torch.float32)
            launch(parts, careful=False)
            sizes = (count, heads, queries, segments, *_strides(out), width, lanes[1], 4)
            self._launch(attention.join, (_cdiv(count, 4), 1), parts, out, stats, None, *sizes)
        else:
            launch(None, careful=False)
        if mask is not False:
            launch(None, careful=True)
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
        lanes, group = [max(16, power_of_two(n)) for n in (depth, width)], heads // key_heads
        height, block, warps, stages = self._attention_tile(max(lanes), q.dtype)
        requests, strides = len(pages.starts) - 1, _strides(pages.keys, pages.values)
        self._launch(
            paged.store, (tokens * key_heads, 1), k, v, pages.keys, pages.values, pages.slots,
            key_heads, size, *k.stride()[:2], *v.stride()[:2], *strides, depth, width, max(lanes),
            warps=1,
        )  # fmt: skip
        segments = _cdiv(min(pages.longest, window or pages.longest), attention.SEGMENT.value)

        def launch(parts: Tensor | None, careful: bool) -> None:
            down = (tokens * group // height + requests) * key_heads
            self._launch(
                paged.attention, (down, 1 if parts is None else segments),
                q, pages.keys, pages.values, out, parts, spans, pages.table, pages.starts, requests,
                key_heads, group, pages.longest, int(0 < window < pages.longest),
                float(scale), *q.stride()[:2], *strides, pages.table.stride(0), size,
                depth, lanes[0], width, lanes[1], height, block, careful,
                warps=8 if parts is None and self._gpu.name == "sm_80" else warps,  # 4 would spill
                stages=1 if careful else stages,
            )  # fmt: skip

        if pages.decodes and 1 < segments <= _MOST_PARTS // (count := tokens * heads):
            parts = q.new_empty((count, segments, lanes[1] + 16), dtype=torch.float32)
            launch(parts, careful=False)
            sizes = (count, heads, 1, segments, *out.stride()[:2], 0, width, lanes[1], 4)
            self._launch(attention.join, (_cdiv(count, 4), 1), parts, out, None, spans, *sizes)
        else:
            launch(None, careful=False)
        if not pages.decodes:  # a lone query reads no key that it does not see
            launch(None, careful=True)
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
        (batch, heads, queries, depth), (_, key_heads, keys, width) = q.shape, v.shape
        lanes = [max(16, power_of_two(size)) for size in (depth, width)]
        if q.dtype == torch.float32 and max(lanes) > 128:  # such rows do not fit the registers
            return super().attention_grad(q, k, v, mask, scale, out, stats, grad, into)
        own, step, warps, stages = self._gradient_tile(max(lanes), q.dtype)
        dense, steps = None, tuple[int, ...]((0, 0, 0))
        if isinstance(mask, Tensor):
            aligned, bounds = self._bounded(mask)
            if aligned is not None:
                dense = mask.view(torch.uint8) if mask.dtype == torch.bool else mask
                steps = _strides(mask)
        else:
            bounds = q.new_zeros((1, 1, queries, 2), dtype=torch.int32)
            bounds[..., 1] = torch.arange(1, queries + 1, device=q.device) if mask else keys
        bounds = bounds.expand(-1, -1, queries, 2).contiguous().expand(batch, heads, queries, 2)
        operands = q, k, v, grad, stats, torch.empty_like(stats), bounds, dense
        sizes: Args = heads, heads // key_heads, queries, keys, float(scale)
        sizes += (*_strides(q, k, v, grad), *bounds.stride()[:2], *steps)
        tile = depth, lanes[0], width, lanes[1], own, step
        self._launch(
            attention_grad.for_queries, (batch * heads * _cdiv(queries, own), 1),
            *operands, out, into[0], *sizes, *_strides(out), *tile, warps=warps, stages=stages,
        )  # fmt: skip
        self._launch(
            attention_grad.for_keys, (batch * key_heads * _cdiv(keys, own), 1),
            *operands, *into[1:], *sizes, *tile, warps=warps, stages=stages,
        )  # fmt: skip
        return into

    def _gradient_tile(self, lanes: int, dtype: torch.dtype) -> tuple[int, int, int, int]:
        """Return a program's own rows, the other side's rows in one step, warps and stages."""
        if dtype == torch.float32 or lanes > 128:
            return 16, 16, 8, 1
        return (64, 32, 4 if lanes <= 64 else 8, 2) if self._gpu.name == "sm_90" else (64, 16, 8, 2)

    def _attention_tile(self, lanes: int, dtype: torch.dtype) -> tuple[int, int, int, int]:
        """Return queries, keys, warps and stages. They fix the bits, so no length may count."""
        if dtype == torch.float32:
            return 16, 16, 4 if lanes == 128 else 8, 1
        if lanes <= 64:
            return 64, 32, 4, 2
        if lanes <= 128:  # other GPUs also hold the operands in registers
            return (64, 16, 4, 2) if self._gpu.name in ("sm_90", "sm_100") else (32, 32, 8, 2)
        return (32, 32, 8, 1) if lanes <= 256 else (16, 16, 8, 1)

    def _bounded(self, mask: Tensor) -> tuple[Tensor | None, Tensor]:
        """Run `attention.align` on a mask [B, H, L, S], taking a row that is shared only once.

        Spans are their own bounds, and need nothing else.
        """
        mask, keys = mask.view(torch.uint8) if mask.dtype == torch.bool else mask, mask.shape[3]
        sizes = [n if step else 1 for n, step in zip(mask.shape, mask.stride()[:3], strict=False)]
        if are_spans(mask):
            return None, mask[: sizes[0], : sizes[1], : sizes[2]].contiguous()
        aligned = mask.new_empty((*sizes, round_up(keys, attention.BLOCKS.value)))
        bounds = mask.new_empty((*sizes, 2), dtype=torch.int32)
        arguments = (mask, bounds, aligned, *sizes[1:], keys, *mask.stride()[:3], 1024)
        self._launch(attention.align, (bounds.numel() // 2, 1), *arguments)
        return aligned, bounds

    def scan(self, given: Operands, marks: Tensor | None, rule: Rule) -> tuple[Tensor, ...]:
        return scan_launches.forward(self._launch, given, marks, rule)

    def scan_in_place(self, given: Operands, slots: Tensor, marks: Tensor, rule: Rule) -> Tensor:
        if given.v.shape[1] > CHUNK:  # one program would write the state while another reads it
            return super().scan_in_place(given, slots, marks, rule)
        return scan_launches.forward(self._launch, given, marks, rule, slots)[0]

    def scan_grad(
        self, given: Operands, grad: Tensor, state_grad: Tensor, delta: bool
    ) -> tuple[Tensor, ...]:
        return scan_launches.backward(self._launch, given, grad, state_grad, delta)

    def sum(self, x: Tensor, divisor: int, dtype: torch.dtype) -> Tensor:
        outer, n, inner = x.shape
        out = x.new_empty((outer, inner), dtype=dtype)
        width = min(power_of_two(n), 1024 if inner == 1 else 8)
        sizes = (out.numel(), n, inner, divisor, 1024 // width, width, _grid_bits(n))
        self._launch(rows.total, (_cdiv(out.numel(), 1024 // width), 1), x, out, *sizes)
        return out

    def softmax(self, x: Tensor, safe: bool, dtype: torch.dtype) -> Tensor:
        (m, n), out = x.shape, x.new_empty(x.shape, dtype=dtype)
        width = 16 if n <= 16 else 256 if n <= 256 else 1024
        sizes = (m, n, safe, 1024 // width, width, _grid_bits(n))
        self._launch(rows.softmax, (_cdiv(m, 1024 // width), 1), x, out, *sizes)
        return out

    def norm(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centres: bool
    ) -> tuple[Tensor, Tensor]:
        m, n = x.shape
        if n > WIDEST_NORM:
            return super().norm(x, weight, bias, eps, centres)
        out, stats = x.new_empty(x.shape), x.new_empty((m, 2), dtype=torch.float32)
        width = max(16, power_of_two(n))
        height = max(1, 1024 // width)
        self._launch(
            rows.norm, (_cdiv(m, height), 1),
            x, weight, bias, out, stats, m, n, float(eps), centres, height, width, _grid_bits(n),
            warps=min(16, max(4, width // 512)),
        )  # fmt: skip
        return out, stats

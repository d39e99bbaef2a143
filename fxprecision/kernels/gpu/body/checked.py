"""Checking each of the body's Triton kernels against float64, before the first use of its kind.

A check has small, seeded operands of its own. The caller's may be very large, be all zeros, or hold
rows of padding on which fp32 and float64 rightly differ.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from fxprecision.aliases import Args, Function
from fxprecision.errors import first_line
from fxprecision.kernels import dispatch
from fxprecision.kernels.body.pages import Pages, scattered
from fxprecision.kernels.body.recurrence import PADDING, START, TOKEN, Operands, Rule
from fxprecision.kernels.body.reference import Reference, are_spans, spans_as_mask
from fxprecision.kernels.gpu.body.attention import SEGMENT
from fxprecision.kernels.gpu.body.launches import TritonKernels, device_of
from fxprecision.kernels.gpu.hardware import Gpu, is_capturing
from fxprecision.kernels.gpu.launch import Launch
from fxprecision.kernels.gpu.selfcheck import Disagreement, fewer
from fxprecision.kernels.problem import Result

_LIMITS = {torch.bfloat16: 5e-3, torch.float16: 1e-3, torch.float32: 2e-5}
_ROWS = 70  # more than any tile of attention or of the ordered matmul has

Kind = tuple[object, ...]


class _Unchecked(Exception):
    """A launch of a new kind has been held back."""


def _kind_of(launch: Launch) -> Kind:
    """Return what selects a kernel's code: its constants, dtypes and missing operands."""
    kind = [launch.kernel]
    for name, value in zip(launch.kernel.arg_names, launch.arguments, strict=True):
        if isinstance(value, Tensor):
            kind.append(value.dtype)
        elif name.isupper() and len(name) > 1:  # M, N and K are sizes
            kind.append(value)
    return tuple(kind)


def _noise(like: Tensor, *shape: int, seed: int = 0) -> Tensor:
    """Return seeded values of that dtype and device, whose last two axes lie in the same order."""
    turned = like.dim() > 1 and like.stride(-2) == 1 != like.stride(-1)
    stored = (*shape[:-2], shape[-1], shape[-2]) if turned else shape
    generator = torch.Generator(like.device).manual_seed(seed)
    values = like.new_empty(stored).normal_(generator=generator)
    return values.mT if turned else values


# Each of these takes a kernel's arguments, and returns small ones that select the same code.


def _small_grouped(x: Tensor, weight: Tensor, ends: Tensor | None, dtype: torch.dtype) -> Args:
    groups, n, k = weight.shape
    n, k = min(n, 32 + n % 16), fewer(k, 256)
    if ends is None:
        groups = min(groups, 2)
    else:  # most groups are empty, and the last rows are in none
        sizes = torch.zeros_like(ends)
        sizes[0], sizes[-1] = 3, 2 * _ROWS - 7
        ends = sizes.cumsum(0, dtype=ends.dtype)
    return _noise(x, 2 * _ROWS, k), _noise(weight, groups, n, k, seed=1), ends, dtype


def _small_ordered(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Args:
    rows = min(x.shape[1], _ROWS)
    return _noise(x, 2, rows, _ROWS), _noise(weight, 2, _ROWS, _ROWS, seed=1), dtype


def _small_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | bool, *rest: object) -> Args:
    group, queries, depth = q.shape[1] // k.shape[1], min(q.shape[2], _ROWS), q.shape[3]
    count = _ROWS + 5 + SEGMENT.value * (k.shape[2] > SEGMENT.value)
    keys, values = _noise(k, 2, 1, count, depth, seed=1), _noise(v, 2, 1, count, v.shape[3], seed=2)
    if isinstance(mask, Tensor):  # left padding, and then a causal mask
        stops = torch.arange(count - queries, count, dtype=torch.int32, device=q.device) + 1
        seen = torch.stack([torch.full_like(stops, 5), stops], 1)
        keys[1, :, 3] = values[1, :, 3] = torch.nan  # this sequence is left to the careful launch
        if not are_spans(mask):
            seen = spans_as_mask(seen, 0, count)
            seen[:, 9] = False
        if mask.is_floating_point():
            lowest = torch.finfo(mask.dtype).min
            seen = _noise(mask[0, 0, 0], *seen.shape).masked_fill(~seen, lowest)
        mask = seen.expand(2, group, -1, -1)
    out = q.new_empty((2, group, queries, v.shape[3]))
    wanted = any(isinstance(value, Tensor) for value in rest[2:])
    stats = out.new_empty(out.shape[:3], dtype=torch.float32) if wanted else None
    return _noise(q, 2, group, queries, depth), keys, values, mask, depth**-0.5, out, stats


def _small_paged(
    q: Tensor, k: Tensor, v: Tensor, spans: Tensor, window: int, pages: Pages, *_: object
) -> Args:
    """One request, whose last tokens are new."""
    far = min(pages.longest, window or pages.longest) > SEGMENT.value
    count, new = _ROWS + SEGMENT.value * far, 1 if pages.decodes else _ROWS
    shapes = [(1, k.shape[2]), (1, v.shape[2])]
    keys, values, table = scattered(q, shapes, [count], size := pages.keys.shape[1])
    places = torch.arange(count, device=q.device)
    slots, starts = table[0, places // size] * size + places % size, table.new_tensor([0, new])
    small = Pages(keys, values, table, slots, starts, count, pages.decodes)
    k, v = (_noise(q, count, *shape, seed=i + 1) for i, shape in enumerate(shapes))
    small.store(k, v)
    spans = torch.stack([torch.zeros_like(places), places + 1], 1)[-new:].int()
    q = _noise(q, new, q.shape[1] // pages.keys.shape[2], q.shape[2])
    small, out = small._replace(slots=slots[-new:]), q.new_empty((*q.shape[:2], v.shape[2]))
    return q, k[-new:], v[-new:], spans, 0, small, q.shape[2] ** -0.5, out


def _small_attention_grad(*arguments: Any) -> Args:
    q, k, v, *rest = _small_attention(*arguments)
    k, v = k.nan_to_num(), v.nan_to_num()
    out = Reference().attention(q, k, v, *rest)
    into = [q.new_empty(t.transpose(1, 2).shape).transpose(1, 2) for t in (q, k, v)]
    return q, k, v, *rest, _noise(out, *out.shape, seed=3), tuple(into)


def _small_scan(given: Operands, marks: Tensor | None, rule: Rule) -> Args:
    """One head, over more than a chunk. Its state begins as S alone."""
    q, k, v, decay, beta = (
        _noise(x, 1, _ROWS, 1, *x.shape[3:], seed=i).contiguous() for i, x in enumerate(given[:5])
    )
    state = given.state.new_zeros((1, 1, *given.state.shape[2:]))
    state[:, :, : v.shape[3]] = _noise(state, v.shape[3], q.shape[3], seed=5)
    if marks is not None:
        marks = marks.new_full((1, _ROWS), TOKEN)
        marks[0, 9], marks[0, -2] = PADDING, START
    small = Operands(q, k * k.shape[3] ** -0.5, v, decay.abs() / -20, beta.sigmoid(), state)
    return small, marks, rule


def _small_scan_in_place(given: Operands, slots: Tensor, marks: Tensor, rule: Rule) -> Args:
    """It begins anew, so the state that one run leaves does not reach the next."""
    small, marks, _ = _small_scan(given, marks, rule)
    marks[0, 0] = START
    return (
        Operands._make([*(x[:, :9] for x in small[:5]), small.state]),
        slots[:1] * 0,
        marks[:, :9],
        rule,
    )


def _small_scan_grad(given: Operands, grad: Tensor, state_grad: Tensor, delta: bool) -> Args:
    small = _small_scan(given, None, Rule(delta, False, grad.dtype))[0]
    shapes = small.v.shape, (1, 1, *state_grad.shape[2:])
    return small, *(_noise(grad, *shape, seed=6).contiguous() for shape in shapes), delta


def _values(name: str, result: Result) -> Tensor:
    """Return a copy, in fp32, of what is to be checked."""
    parts = [result] if isinstance(result, Tensor) else result
    parts = parts[:1] if name in ("norm", "scan") else parts
    return torch.cat([part.flatten() for part in parts]).float()


def _small_sum(x: Tensor, *rest: object) -> Args:
    return _noise(x, min(len(x), 3), x.shape[1], min(x.shape[2], 19)).contiguous(), *rest


def _small_softmax(x: Tensor, *rest: object) -> Args:
    return _noise(x, 3, x.shape[1]).contiguous(), *rest


def _small_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: object) -> Args:
    factors = (None if t is None else _noise(t, len(t)) for t in (weight, bias))
    return *_small_softmax(x), *factors, *rest


_SMALL: dict[str, Function] = {
    "grouped": _small_grouped,
    "ordered": _small_ordered,
    "attention": _small_attention,
    "attention_grad": _small_attention_grad,
    "paged_attention": _small_paged,
    "scan": _small_scan,
    "scan_in_place": _small_scan_in_place,
    "scan_grad": _small_scan_grad,
    "sum": _small_sum,
    "softmax": _small_softmax,
    "norm": _small_norm,
}


class CheckedKernels(TritonKernels):
    """The plain GEMM is the sites', which has its own check."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self._passed: set[Kind] = set()
        for name in _SMALL:
            setattr(self, name, functools.partial(self._checked, name))

    def check_basics(self, device: torch.device) -> None:
        """Raise `Disagreement` if Triton, or its matrix instructions, do not work on a device."""
        if not is_capturing(device):
            x = torch.empty((1, 1, 1, 64), dtype=torch.bfloat16, device=device)
            self._check("sum", (x[0].mT, 1, x.dtype))
            self._check("attention", (x, x, x, False))

    def start(self, launch: Launch) -> None:
        if _kind_of(launch) not in self._passed and not is_capturing(device_of(launch)):
            raise _Unchecked
        super().start(launch)

    def _checked(self, name: str, *arguments: object) -> Result:
        try:
            return getattr(TritonKernels, name)(self, *arguments)
        except _Unchecked:
            pass
        try:
            self._check(name, arguments)
        except Disagreement as error:
            raise dispatch.cannot_fall_back(f"{name} kernel for the body", error) from error
        return getattr(self._trusting(), name)(*arguments)

    def _trusting(self) -> TritonKernels:
        """Return kernels that count each kind of launch as checked."""
        kernels = TritonKernels(self._gpu)

        def start(launch: Launch) -> None:
            self._passed.add(_kind_of(launch))
            TritonKernels.start(kernels, launch)

        kernels.start = start  # type: ignore[method-assign]
        return kernels

    def _check(self, name: str, arguments: Args) -> None:
        """Raise `Disagreement` unless the code that this call selects is right on a small trial."""
        trial, small = TritonKernels(self._gpu), _SMALL[name](*arguments)
        run = getattr(trial, name)
        if name == "grouped":  # its tile follows the sizes
            run = functools.partial(trial.grouped_by, trial.group_tile(*arguments[:2]))
        try:
            got = run(*small)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a compiler can fail in any way
            raise Disagreement(first_line(error)) from error
        firsts = [each if isinstance(each, Tensor) else each[0] for each in (small[0], got)]
        limit = max(_LIMITS[tensor.dtype] for tensor in firsts)
        got, want = _values(name, got), _values(name, getattr(Reference(), name)(*small))
        finite = want.isfinite()
        size, miss = float(want[finite].norm()), float((got - want)[finite].norm())
        if not miss <= size * limit:
            raise Disagreement(f"{name} has a relative error of {miss / max(size, 1e-30):.1e}")

"""Choosing, building and checking the kernel for a call, once for each kind of call."""

import contextlib
import contextvars
import functools
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fxprecision.errors import KernelWarning, first_line
from fxprecision.ir.spec import Spec, decode
from fxprecision.kernels import softmax_stats
from fxprecision.kernels.cpu.launch import FORMATS, CpuKernel, CpuSoftmax
from fxprecision.kernels.gpu import launch, selfcheck, tiles, tuning
from fxprecision.kernels.gpu.tiles import Problem, Tile

Kernel = Callable[..., Any]

_log = logging.getLogger(__name__)
_kernels: dict[tuple[Any, ...], Kernel] = {}
_warned: set[str] = set()
_reference_only = contextvars.ContextVar("reference_only", default=False)
_encode = functools.lru_cache(maxsize=1024)(Spec.encode)


@contextlib.contextmanager
def reference_only() -> Iterator[None]:
    """Within this block no kernel is built, and torch ops do the work."""
    token = _reference_only.set(True)
    try:
        yield
    finally:
        _reference_only.reset(token)


def path(spec: Spec, device: torch.device, *operand_dtypes: torch.dtype | None) -> str:
    """Return which implementation serves a call: "triton", "cpu" or "torch"."""
    supported = all(dtype is None or dtype in FORMATS for dtype in operand_dtypes)
    if spec.kernel == "torch" or spec.needs_float64() or not supported:
        return "torch"
    if spec.kernel == "triton" or device.type == "cuda":
        return "triton"
    return "cpu" if device.type == "cpu" else "torch"


def run(tail: str, text: str, x: Tensor, weight: Tensor, bias: Tensor | None, *extra: Any) -> Any:
    """Run the spec `text` on a matrix `x`. `tail` and `extra` are as in `gpu.epilogue`."""
    if _reference_only.get() or not x.numel() or not weight.numel():
        problem = problem_of(tail, decode(text), x, weight, bias, *extra)
        return selfcheck.expected(problem, x, weight, bias, *extra)
    key: tuple[Any, ...] = (
        tail,
        text,
        x.dtype,
        weight.dtype,
        None if bias is None else bias.dtype,
        extra[0].dtype if extra and extra[0] is not None else None,
        weight.stride()[1] == 1,
    )
    if not x.is_cpu or '"triton"' in text:  # the CPU kernel needs no more, and its calls are short
        key += (x.device, x.stride()[1] == 1, *_sizes(decode(text), x, weight))
    if (kernel := _kernels.get(key)) is None:
        kernel, settled = _choose(tail, decode(text), (x, weight, bias, *extra))
        if settled:
            _kernels[key] = kernel
    return kernel(x, weight, bias, *extra)


def linear(spec: Spec, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return run("store", _encode(spec), x, weight, bias)


def stats_grad(spec: Spec, *operands: Any) -> Tensor:
    return run("stats_grad", _encode(spec), *operands)


def _sizes(spec: Spec, x: Tensor, weight: Tensor) -> tuple[int, int, int, int]:
    """M, N and K as far as they decide the kernel, and the power of two that divides K."""
    (m, k), n = x.shape, weight.shape[0]
    if spec.role == "grad":  # K may be the token count here
        return tiles.bucket(m), n, tiles.power_of_two(k), 0 if k % 128 else 128
    return tiles.bucket(m), n, k, k & -k


def problem_of(
    tail: str, spec: Spec, x: Tensor, weight: Tensor, bias: Tensor | None, *extra: Any
) -> Problem:
    selection_bias = extra[0] if tail == "route" else None
    own, selection = (None if b is None else b.dtype for b in (bias, selection_bias))
    m, n, k, whole_k = _sizes(spec, x, weight)
    return Problem(spec, tail, m, n, k, x.dtype, weight.dtype, own, selection, whole_k)


def _choose(tail: str, spec: Spec, operands: tuple[Any, ...]) -> tuple[Kernel, bool]:
    """Return the kernel, and whether the choice is final."""
    x, weight = operands[:2]
    problem = problem_of(tail, spec, *operands)
    in_torch = functools.partial(selfcheck.expected, problem)
    kinds = (x.dtype, weight.dtype, problem.bias_dtype, problem.selection_bias_dtype)
    chosen = path(spec, x.device, *kinds)
    if chosen == "triton" and not x.is_cuda and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(
            f'"kernel": "triton" needs CUDA tensors or TRITON_INTERPRET=1, but these are on '
            f'{x.device}; use "auto"'
        )
    try:
        if chosen == "triton":
            return _triton(problem, operands)
        if chosen == "cpu":
            return _cpu(tail, spec, operands) or in_torch, True
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler can fail in any way, and the policy must still hold
        _log.debug("no kernel for %s", problem, exc_info=True)
        if chosen not in _warned:
            _warned.add(chosen)
            warnings.warn(
                f"fxprecision's {chosen} kernel cannot be used ({first_line(error)}); "
                "slower torch ops compute the same values",
                KernelWarning,
                stacklevel=2,
            )
    return in_torch, True


def _cpu(tail: str, spec: Spec, operands: tuple[Any, ...]) -> Kernel | None:
    x, weight = operands[:2]
    if tail == "stats":
        stats = CpuSoftmax(spec, x, weight).stats
        return functools.partial(softmax_stats.forward_by_tiles, linear, spec, tile_stats=stats)
    if tail == "stats_grad":
        grad = CpuSoftmax(spec, x, weight).grad
        return functools.partial(softmax_stats.tile_grad, linear, spec, logit_grad=grad)
    if weight.stride(1) != 1 and not spec.batch_invariant:
        return None  # a transposed weight, as in backward, is widened block by block instead
    kernel = CpuKernel(spec, x, weight, *operands[2:])
    return kernel.route if tail == "route" else kernel.linear


def _triton(problem: Problem, operands: tuple[Any, ...]) -> tuple[Kernel, bool]:
    device = operands[0].device
    card = launch.card_of(device)
    on_gpu = device.type == "cuda"
    vendor_exact = on_gpu and not torch.backends.cuda.matmul.allow_fp16_accumulation
    options = [t for t in tiles.candidates(problem, card) if vendor_exact or t != tiles.VENDOR]
    tuned = tuning.remembered(problem, device, options) if problem.spec.autotune else None
    if on_gpu and torch.cuda.is_current_stream_capturing():  # checking and timing must wait
        return launch.build(problem, tuned or options[0], card), False

    def checked(tile: Tile) -> Kernel:
        kernel = launch.build(problem, tile, card)
        selfcheck.check(kernel, problem, tile, operands)
        return kernel

    if tuned or not problem.spec.autotune:
        _log.debug("%s: %s", problem, tuned or options[0])
        return checked(tuned or options[0]), True
    working = {options[0]: checked(options[0])}
    for tile in options[1:]:
        try:
            working[tile] = checked(tile)
        except Exception:  # a rival that does not build or is wrong simply does not compete
            _log.debug("dropped %s for %s", tile, problem, exc_info=True)
    runs: dict[Tile, Callable[[], object]] = {
        tile: functools.partial(kernel, *operands) for tile, kernel in working.items()
    }
    return working[tuning.tune(problem, device, runs)], True

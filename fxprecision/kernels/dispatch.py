"""Choosing, building and checking the kernel for a call, once for each kind of call."""

import contextlib
import contextvars
import functools
import logging
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxprecision.errors import KernelWarning, first_line
from fxprecision.ir import dtypes
from fxprecision.ir.spec import Spec, decode
from fxprecision.kernels.cpu import launch as cpu
from fxprecision.kernels.gpu import cards, choice
from fxprecision.kernels.problem import Named, Problem, layouts, sizes
from fxprecision.kernels.tails.table import tail_named

TORCH, CPU, TRITON = "torch ops", "C++", "Triton"
_LIMIT = 2048  # kinds of call that are remembered; a caller may use new constants without end


class Served(NamedTuple):
    """One call, and the kernel that ran it. `fallback` says why that is not the one intended."""

    tail: str
    kernel: str
    fallback: str | None
    thread: int


class TorchKernel:
    """A tail's reference, as a kernel."""

    def __init__(self, tail: str, spec: Spec, fallback: str | None = None) -> None:
        self.name = f"{TORCH} ({fallback})" if fallback else TORCH
        self.fallback, self._run = fallback, functools.partial(tail_named(tail).reference, spec)

    def __call__(self, x: Tensor, weight: Tensor, named: Named) -> Any:
        return self._run(x, weight, **named)


_log = logging.getLogger(__name__)
_kernels: dict[tuple[Any, ...], Any] = {}
_warned: set[str] = set()
_observers: list[list[Served]] = []
_mode = contextvars.ContextVar("mode", default="")
encode = functools.lru_cache(maxsize=1024)(Spec.encode)


@contextlib.contextmanager
def _in_mode(mode: str) -> Iterator[None]:
    token = _mode.set(mode)
    try:
        yield
    finally:
        _mode.reset(token)


def reference_only() -> contextlib.AbstractContextManager[None]:
    """Within this block no kernel is built, and torch ops do the work."""
    return _in_mode("reference")


def retuning() -> contextlib.AbstractContextManager[None]:
    """Within this block every call times its tiles afresh, and stores the winners."""
    return _in_mode("tune")


@contextlib.contextmanager
def observed() -> Iterator[list[Served]]:
    """Collect the calls of all threads, since a backward pass on a GPU has its own."""
    served: list[Served] = []
    _observers.append(served)
    try:
        yield served
    finally:
        _observers[:] = [other for other in _observers if other is not served]


def family(spec: Spec, device: torch.device, *operand_dtypes: torch.dtype) -> str:
    """Return which implementation is meant to serve a call."""
    if spec.kernel == "torch" or spec.needs_float64() or torch.float64 in operand_dtypes:
        return TORCH
    if spec.kernel == "triton" or device.type == "cuda":
        return TRITON
    return CPU if device.type == "cpu" else TORCH


def check(tail: str, spec: Spec, x: Tensor, weight: Tensor, named: Named) -> None:
    """Raise unless the shapes, dtypes and devices suit the tail. Fake tensors will do."""
    if weight.dim() != 2 or x.dim() != 2 or x.shape[1] != weight.shape[1]:
        shapes = f"x is {tuple(x.shape)} and the weight {tuple(weight.shape)}"
        raise ValueError(f"expected x as [..., K] and the weight as [N, K], but {shapes}")
    for dtype in (x.dtype, weight.dtype):
        if dtype not in dtypes.FLOATS:
            raise TypeError(f"expected {', '.join(dtypes.BY_NAME)} operands, got {dtype}")
    if not (x.is_cpu and weight.is_cpu) and weight.device != x.device:
        raise ValueError(f"operands are on both {x.device} and {weight.device}")
    tail_named(tail).check_operands(spec, x, weight, named)


def check_storage(*tensors: Tensor | None) -> None:
    """FSDP and offloading free a tensor's storage between uses, and leave its shape."""
    for tensor in tensors:
        if tensor is None:
            continue
        count = tensor.numel()
        if count and not tensor.is_contiguous():
            count = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        held = tensor.untyped_storage().nbytes()
        if count and held < (tensor.storage_offset() + count) * tensor.itemsize:
            raise RuntimeError(
                f"the storage of an operand of shape {tuple(tensor.shape)} has been freed or "
                f"shrunk to {held} bytes; gather or load it before the call"
            )


def run(tail: str, text: str, x: Tensor, weight: Tensor, **operands: Tensor | None) -> Any:
    """Run the spec `text` on a matrix `x`. Kernels take raw pointers, so all is checked here."""
    spec = decode(text)
    named: dict[str, Tensor] = {}
    key: tuple[Any, ...] = (tail, text, x.dtype, weight.dtype, weight.shape[:1])
    for name, tensor in operands.items():
        if tensor is not None:
            named[name] = tensor
            key += (name, tensor.dtype)
    check(tail, spec, x, weight, named)
    check_storage(x, weight, *named.values())
    if not x.is_cpu or spec.kernel == "triton":
        key += (x.device, sizes(x, weight), layouts(x, weight), choice.vendor_is_exact(x))
    mode, empty = _mode.get(), not x.numel() or not weight.numel()
    if mode or empty or (kernel := _kernels.get(key)) is None:
        tail_named(tail).check_spec(spec, weight.shape[0], named)
        if mode == "reference" or empty:
            return TorchKernel(tail, spec)(x, weight, named)
        kernel, settled = _choose(tail, spec, x, weight, named)
        if settled:
            if len(_kernels) >= _LIMIT:
                _kernels.pop(next(iter(_kernels)), None)
            _kernels[key] = kernel
    for served in _observers:
        fallback = getattr(kernel, "fallback", None)
        served.append(Served(tail, kernel.name, fallback, threading.get_ident()))
    return kernel(x, weight, named)


def _choose(tail: str, spec: Spec, x: Tensor, weight: Tensor, named: Named) -> tuple[Any, bool]:
    """Return the kernel, and whether the choice is final."""
    chosen = family(spec, x.device, x.dtype, weight.dtype, *(t.dtype for t in named.values()))
    if chosen == TORCH:
        return TorchKernel(tail, spec), True
    if chosen == TRITON and not x.is_cuda and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(
            f'"kernel": "triton" needs CUDA tensors or TRITON_INTERPRET=1, but these are on '
            f'{x.device}; use "auto"'
        )
    reason = cards.card_of(x.device).objection() if chosen == TRITON else None
    subject = "kernels"
    capturing = x.is_cuda and not reason and torch.cuda.is_current_stream_capturing()
    if capturing:
        reason = "its first use fell inside a CUDA graph capture; run these shapes once before"
    try:
        if chosen == CPU:
            return cpu.kernel_for(tail, spec, x, weight, named), True
        if not reason:
            subject = f"{tail} kernel for a {weight.shape[0]}x{weight.shape[1]} weight"
            problem = Problem.of(tail, spec, x, weight, named)
            return choice.kernel_for(problem, x, weight, named, _mode.get() == "tune"), True
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler can fail in any way, and the policy must still hold
        _log.debug("no %s %s", chosen, subject, exc_info=True)
        reason = first_line(error)
    message = (
        f"fxprecision's {chosen} {subject} cannot be used ({reason}); "
        "slower torch ops compute the same values"
    )
    if message not in _warned:
        warnings.warn(message, KernelWarning, stacklevel=2)
        _warned.add(message)
    return TorchKernel(tail, spec, reason), not capturing

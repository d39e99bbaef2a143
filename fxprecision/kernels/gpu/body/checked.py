"""Checking each of the body's Triton kernels against float64, before the first use of its kind."""

import functools
from typing import Any

import torch
from torch import Tensor

from fxprecision.errors import first_line
from fxprecision.kernels.body.reference import Reference
from fxprecision.kernels.gpu.body.launches import TritonKernels
from fxprecision.kernels.gpu.hardware import Gpu
from fxprecision.kernels.gpu.launch import Launch
from fxprecision.kernels.gpu.selfcheck import Disagreement

_LIMITS = {torch.bfloat16: 5e-3, torch.float16: 1e-3, torch.float32: 2e-5}


class _Unchecked(Exception):
    """A launch of a new kind has been held back."""


def _kind_of(launch: Launch) -> tuple[Any, ...]:
    """Return what selects a kernel's code: its constants, dtypes and missing operands."""
    kind = [launch.kernel]
    for name, value in zip(launch.kernel.arg_names, launch.arguments, strict=True):
        if isinstance(value, Tensor):
            kind.append(value.dtype)
        elif name.isupper() and len(name) > 1:  # M, N and K are sizes
            kind.append(value)
    return tuple(kind)


def _noise_like(tensor: Tensor) -> Tensor:
    """The caller's own values will not do, since they may be all zeros."""
    generator = torch.Generator(tensor.device).manual_seed(0)
    return torch.empty_like(tensor).normal_(generator=generator)


class CheckedKernels(TritonKernels):
    """The plain GEMM is the sites', which has its own check."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self._passed: set[tuple[Any, ...]] = set()
        for name in ("grouped", "ordered", "attention", "sum", "softmax", "norm"):
            setattr(self, name, functools.partial(self._checked, name))

    def start(self, launch: Launch) -> None:
        waits = not (launch.arguments[0].is_cuda and torch.cuda.is_current_stream_capturing())
        if _kind_of(launch) not in self._passed and waits:
            raise _Unchecked
        super().start(launch)

    def _checked(self, name: str, first: Tensor, *rest: Any) -> Any:
        try:
            return getattr(TritonKernels, name)(self, first, *rest)
        except _Unchecked:
            self._passed |= self._try(name, _noise_like(first), rest)
        return getattr(TritonKernels, name)(TritonKernels(self._gpu), first, *rest)

    def _try(self, name: str, first: Tensor, rest: tuple[Any, ...]) -> set[tuple[Any, ...]]:
        """Return the kinds of launch that the call has shown to be right."""
        kinds, trial = set(), TritonKernels(self._gpu)

        def start(launch: Launch) -> None:
            kinds.add(_kind_of(launch))
            TritonKernels.start(trial, launch)

        trial.start = start  # type: ignore[method-assign]
        try:
            got = getattr(trial, name)(first, *rest)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a compiler can fail in any way, and the policy must still hold
            raise Disagreement(first_line(error)) from error
        got = (got[0] if name == "norm" else got).clone()
        want = getattr(Reference(), name)(first, *rest)
        want = (want[0] if name == "norm" else want).float()
        finite = want.isfinite()
        size = float(want[finite].norm())
        miss = float((got.float() - want)[finite].norm())
        if not miss <= size * max(_LIMITS[got.dtype], _LIMITS[first.dtype]):
            raise Disagreement(f"{name} has a relative error of {miss / max(size, 1e-30):.1e}")
        return kinds if size else set()

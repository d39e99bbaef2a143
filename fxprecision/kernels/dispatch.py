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

from fxprecision import events
from fxprecision.aliases import Args
from fxprecision.errors import KernelWarning, first_line
from fxprecision.ir import dtypes
from fxprecision.ir.spec import Spec, decode
from fxprecision.kernels import problem as problems
from fxprecision.kernels.cpu.launch import Gemm, Softmax
from fxprecision.kernels.gpu import choice, cublas, hardware
from fxprecision.kernels.problem import LAST_BUCKET, Kernel, Named, Problem, Result
from fxprecision.kernels.tails.stats import Stats
from fxprecision.kernels.tails.table import tail_named
from fxprecision.kernels.whole_rows import WholeRows

TORCH, CPU, TRITON = "torch ops", "C++", "Triton"
_LIMIT = 2048  # kinds of call that are remembered; a caller may use new constants without end


Key = Args  # the tail, the spec, and all of a call's operands that selects a kernel


class Warmed(NamedTuple):
    """A GPU kernel that is ready, and the calls that it serves."""

    tail: str  # what follows the GEMM, such as "store" or "route"
    role: str  # "router", "lm_head", "grad" for a backward GEMM, or "" for a direct call
    tokens: int  # more than half this many, and up to it; 16384 stands for all above too
    n: int  # the GEMM's columns
    kernel: str


class TorchKernel:
    """A tail's reference, as a kernel."""

    problem: Problem | None = None  # of the Triton kernel that it stands in for

    def __init__(self, tail: str, spec: Spec, fallback: str | None = None) -> None:
        self.name = f"{TORCH} ({fallback})" if fallback else TORCH
        self.fallback, self._run = fallback, functools.partial(tail_named(tail).reference, spec)

    def __call__(self, x: Tensor, weight: Tensor, named: Named) -> Result:
        return self._run(x, weight, **named)


_log = logging.getLogger(__name__)
_kernels: dict[Key, Kernel] = {}
_warned: set[str] = set()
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


def is_reference_only() -> bool:
    return _mode.get() == "reference"


observed = events.kernel_calls.collected


def note_served(tail: str, kernel: str, fallback: str | None) -> None:
    if events.kernel_calls:
        events.kernel_calls.emit(events.KernelCall(tail, kernel, fallback, threading.get_ident()))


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
        needed, held = tensor.nbytes, tensor.untyped_storage().nbytes()
        if needed and not tensor.is_contiguous():
            last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
            needed = (last + 1) * tensor.itemsize
        if offset := tensor.storage_offset():
            needed += int(offset) * tensor.itemsize * bool(needed)
        if held < needed:
            raise RuntimeError(
                f"the storage of an operand of shape {tuple(tensor.shape)} has been freed or "
                f"shrunk to {held} bytes; gather or load it before the call"
            )


def run(tail: str, text: str, x: Tensor, weight: Tensor, **operands: Tensor | None) -> Any:
    """Run the spec `text` on a matrix `x`. Kernels take raw pointers, so all is checked here."""
    named: dict[str, Tensor] = {}
    shape, size = x.shape, weight.shape
    key: Key = (tail, text, x.dtype, weight.dtype)
    for name, tensor in operands.items():
        if tensor is not None:
            named[name] = tensor
            key += (name, tensor.dtype)
    # A CPU kernel's key vouches for all but x's shape, the devices and the named operands' shapes.
    kernel = _kernels.get((*key, size)) if x.is_cpu and weight.is_cpu and not _mode.get() else None
    if kernel is None or len(shape) != 2 or shape[1] != size[1] or not shape[0]:
        kernel = _kernel_for(key, x, weight, named)
        if kernel is None:
            return TorchKernel(tail, decode(text))(x, weight, named)
    elif named:
        tail_named(tail).check_operands(decode(text), x, weight, named)
    check_storage(x, weight, *named.values())
    if events.kernel_calls:
        note_served(tail, kernel.name, getattr(kernel, "fallback", None))
    return kernel(x, weight, named)


def _kernel_for(key: Key, x: Tensor, weight: Tensor, named: Named) -> Kernel | None:
    """Check a call, and return its kernel, or None if the tail's reference is to run."""
    tail, spec = key[0], decode(key[1])
    check(tail, spec, x, weight, named)
    if not x.is_cpu or spec.kernel == "triton":
        key += (x.device, cublas.sums_in_fp32(weight), problems.geometry(spec, x, weight))
    else:
        key += (weight.shape,)
    mode, empty = _mode.get(), not x.numel() or not weight.numel()
    if mode or empty or (kernel := _kernels.get(key)) is None:
        check_storage(x, weight, *named.values())
        tail_named(tail).check_spec(spec, weight.shape[0], named)
        if mode == "reference" or empty:
            return None
        kernel, settled = _choose(tail, spec, x, weight, named)
        if settled:
            _remember(key, kernel)
    return kernel


def warm_up(max_tokens: int = LAST_BUCKET) -> list[Warmed]:
    """Build and check the GPU kernels for every token count, at each site that has run so far.

    A site's first call in a new range of token counts may build a kernel and wait for its check.
    After this, no call of those sites does. A CPU needs no warm-up: one kernel serves all counts.

    Args:
        max_tokens: The most tokens that one call will have. The default covers any number.

    Returns:
        One entry for each GEMM and power of two of tokens, with the kernel that serves it.

    Raises:
        ValueError: If `max_tokens` is not a positive integer.

    Example:
        >>> model(input_ids, labels=labels).loss.backward()  # doctest: +SKIP
        >>> kernels = fxprecision.warm_up()
    """
    if not isinstance(max_tokens, int) or max_tokens < 1:
        raise ValueError(f"max_tokens must be a positive integer, got {max_tokens!r}")
    known = [(key[:-1], getattr(k, "problem", None)) for key, k in list(_kernels.items())]
    sites = dict.fromkeys((kind, problem.with_tokens(1)) for kind, problem in known if problem)
    ready = []
    for (*kind, device, with_cublas), seen in sites:
        for tokens in problems.buckets(min(max_tokens, tail_named(seen.tail).most_tokens(seen))):
            problem = seen.with_tokens(tokens)
            key = (*kind, device, with_cublas, problem.geometry())
            if (kernel := _kernels.get(key)) is None:
                kernel, settled = _choose_on_gpu(problem, device, with_cublas, None)
                if settled:
                    _remember(key, kernel)
            ready.append(Warmed(seen.tail, seen.spec.role, tokens, seen.n, kernel.name))
    return ready


def _remember(key: Key, kernel: Kernel) -> None:
    if len(_kernels) >= _LIMIT:
        _kernels.pop(next(iter(_kernels)), None)
    _kernels[key] = kernel


def _choose(tail: str, spec: Spec, x: Tensor, weight: Tensor, named: Named) -> tuple[Kernel, bool]:
    """Return the kernel, and whether the choice is final."""
    if spec.whole_rows and tail == Stats.name:
        return WholeRows(spec, functools.partial(run, "store", spec.raw().encode())), True
    chosen = family(spec, x.device, x.dtype, weight.dtype, *(t.dtype for t in named.values()))
    if chosen == TORCH:
        return TorchKernel(tail, spec), True
    if chosen == CPU:
        try:
            if tail in Softmax.tails:
                return Softmax(tail, spec, x, weight, named), True
            return Gemm(spec, x, weight, named), True
        except Exception as error:  # a compiler can fail in any way, and the policy must still hold
            return _fall_back(tail, spec, f"{CPU} kernels", first_line(error)), True
    check_triton_can_run(x.device)
    problem = Problem.of(tail, spec, x, weight, named)
    return _choose_on_gpu(problem, x.device, cublas.sums_in_fp32(weight), (x, weight, named))


def check_triton_can_run(device: torch.device) -> None:
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(
            f'"kernel": "triton" needs CUDA tensors or TRITON_INTERPRET=1, but these are on '
            f'{device}; use "auto"'
        )


def _choose_on_gpu(
    problem: Problem, device: torch.device, with_cublas: bool, operands: choice.Operands | None
) -> tuple[Kernel, bool]:
    tail, spec = problem.tail, problem.spec
    if reason := hardware.gpu_of(device).unsupported_reason():
        return _fall_back(tail, spec, f"{TRITON} kernels", reason), True
    checked = [kernel for key, kernel in list(_kernels.items()) if device in key]
    chooser = choice.Chooser(problem, device, with_cublas, checked)
    # Triton and torch ops give other bits, so an invariant site keeps what its first call got.
    earlier = _of_other_buckets(problem, checked) if spec.batch_invariant else None
    if isinstance(earlier, TorchKernel):
        return earlier, True
    try:
        return chooser.kernel(operands, retune=_mode.get() == "tune"), True
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # as for the CPU
        final = not isinstance(error, choice.Capturing)
        if earlier is not None or (spec.batch_invariant and not final):
            raise cannot_fall_back(f"{tail} kernel for {problem.m} tokens", error) from error
        subject = f"{tail} kernel for a {problem.n}x{problem.k} weight" if final else "kernels"
        kernel = _fall_back(tail, spec, f"{TRITON} {subject}", first_line(error))
        kernel.problem = problem
        return kernel, final


def _of_other_buckets(problem: Problem, kernels: list[Kernel]) -> Kernel | None:
    """Return a kernel that serves the same work at another token count, or None."""
    site = problem.with_tokens(1)
    known = ((kernel, getattr(kernel, "problem", None)) for kernel in kernels)
    return next((kernel for kernel, own in known if own and own.with_tokens(1) == site), None)


def cannot_fall_back(subject: str, error: Exception) -> RuntimeError:
    """Return the error for a batch-invariant kernel that fails after its family has been chosen."""
    return RuntimeError(
        f"fxprecision's {TRITON} {subject} cannot be used ({first_line(error)}), and another "
        "kernel in its place would change a token's bits in mid-run. A rule with "
        "compute_dtype: float64 needs no Triton kernel"
    )


def _fall_back(tail: str, spec: Spec, subject: str, reason: str) -> TorchKernel:
    warn_of_fallback(subject, reason)
    return TorchKernel(tail, spec, reason)


def warn_of_fallback(subject: str, reason: str) -> None:
    """Tell the user, once, that torch ops stand in for the kernels named by `subject`."""
    _log.debug("no %s", subject, exc_info=True)
    message = (
        f"fxprecision's {subject} cannot be used ({reason}); "
        "slower torch ops compute the same values"
    )
    if message not in _warned:
        warnings.warn(message, KernelWarning, stacklevel=2)
        _warned.add(message)

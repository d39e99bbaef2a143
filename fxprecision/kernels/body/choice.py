"""Which family of kernels serves the body on a device."""

import torch

from fxprecision.errors import first_line
from fxprecision.ir.spec import Spec
from fxprecision.kernels import dispatch
from fxprecision.kernels.body.reference import Reference
from fxprecision.kernels.cpu.body import CpuKernels
from fxprecision.kernels.gpu import hardware
from fxprecision.kernels.gpu.selfcheck import Disagreement

REFERENCE = Reference()
_chosen: dict[tuple[str, torch.device], Reference] = {}


def family(kernel: str, device: torch.device) -> str:
    """Name the kernels that are meant to run, without building any."""
    if device.type == "meta" and kernel == "auto":
        return "Triton on CUDA, C++ on CPU"
    name = dispatch.family(Spec(kernel=kernel), device)
    return REFERENCE.name if name == dispatch.TORCH else name


def kernels_for(kernel: str, device: torch.device) -> Reference:
    """Return the kernels for "auto", "triton" or "torch". The last is the float64 reference."""
    if dispatch.is_reference_only():
        return REFERENCE
    if (found := _chosen.get((kernel, device))) is None:
        found = _chosen[kernel, device] = _load(family(kernel, device), device)
    dispatch.note_served("body", found.name, found.fallback)
    return found


def _fallback(subject: str, reason: str) -> Reference:
    dispatch.warn_of_fallback(subject, reason)
    reference = Reference()
    reference.fallback = reason
    return reference


def _load(name: str, device: torch.device) -> Reference:
    if name == dispatch.CPU:
        try:
            return CpuKernels()
        except Exception as error:  # a compiler can fail in any way, and the policy must still hold
            return _fallback(f"{name} kernels", first_line(error))
    if name != dispatch.TRITON:
        return REFERENCE
    dispatch.check_triton_can_run(device)
    if reason := (gpu := hardware.gpu_of(device)).unsupported_reason():
        return _fallback(f"{name} kernels", reason)
    from fxprecision.kernels.gpu.body.checked import CheckedKernels

    kernels = CheckedKernels(gpu)
    try:  # only before the first call may all of a device's work go to the reference
        kernels.check_basics(device)
    except Disagreement as error:
        return _fallback(f"{name} kernels for the body", str(error))
    return kernels

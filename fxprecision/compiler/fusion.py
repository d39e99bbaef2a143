"""Deciding whether Inductor may fuse the body, by a trial of its code against eager code."""

import functools
import json

import torch
import torch.nn.functional as F
from torch import Tensor

from fxprecision._torch import compilation, dispatcher
from fxprecision.aliases import Function, Kwargs
from fxprecision.body import torch_calls
from fxprecision.errors import first_line
from fxprecision.kernels import dispatch

# With these, Inductor computes each step as it is written. They hold for our graphs alone.
EXACT: Kwargs = {
    "emulate_precision_casts": True,  # keeps roundings, and has Triton contract nothing
    "eager_numerics.division_rounding": True,
    "eager_numerics.disable_ftz": True,
    "pattern_matcher": False,  # its rewrites hold only for real numbers
    "constant_and_index_propagation": False,  # it folds floats in float64
    "cpp.enable_unsafe_math_opt_flag": False,
    "cpp.enable_floating_point_contract_flag": "off",
}
# A sum of experts has few terms. As a loop, it would be vectorised along those.
FAST: Kwargs = {"unroll_reductions_threshold": 17}


def _trial(call: Function, x: Tensor, weight: Tensor) -> list[Tensor]:
    """Chains of each kind of step. x is [rows, width] and the weight [width], in 16 bits."""

    def run(function: Function, *args: object) -> Tensor:
        return call(torch_calls.key_of(function), "auto", False, *args)

    mixed = run(torch.add, run(torch.mul, x, 0.22), run(torch.mul, x, weight))
    wide = run(Tensor.float, mixed)
    inverse = run(torch.rsqrt, run(torch.add, run(torch.mean, run(torch.pow, wide, 2), -1), 1e-6))
    scaled = run(torch.add, run(torch.mul, wide, inverse[:, None]), wide)
    shares = run(torch.softmax, scaled, -1)
    return [
        run(torch.mul, run(F.silu, mixed), run(Tensor.to, scaled, x.dtype)),
        run(torch.div, shares, scaled),
        run(F.layer_norm, scaled, x.shape[1:], run(Tensor.float, weight), scaled[0]),
        run(Tensor.float, F.pad(mixed, (1, 0), value=0.1)),
        run(torch.sum, mixed, 0),
        run(torch.sum, mixed[4:12], 0),
        run(torch.topk, mixed, 8)[1],
    ]


def _operands(device: torch.device) -> tuple[Tensor, Tensor]:
    """Rows of many sizes, with ties, a NaN and an infinity, and with a vector's tail."""
    generator = torch.Generator("cpu").manual_seed(0)
    x = torch.randn(37, 77, generator=generator, dtype=torch.float32, device="cpu")
    x *= torch.logspace(-40, 10, len(x), device="cpu").roll(-30)[:, None]
    x[1, 3], x[2, 5], x[3, :40] = torch.nan, torch.inf, 1e6
    return x.to(device, torch.bfloat16), x[0].flip(0).to(device, torch.bfloat16)


@functools.cache
def _passes(device: torch.device, settings: str) -> bool:
    try:
        with dispatcher.real_tensors(), torch.autocast(device.type, enabled=False):
            operands = _operands(device)
            fused = functools.partial(_trial, torch_calls.fused_call)
            got = compilation.compile_aside(fused, operands, json.loads(settings))(*operands)
            for own, want in zip(got, _trial(torch_calls.call, *operands), strict=True):
                torch.testing.assert_close(own, want, rtol=0, atol=0, equal_nan=True)
    except Exception as error:  # a compiler can fail in any way
        why = (
            "its bits are not eager code's" if type(error) is AssertionError else first_line(error)
        )
        dispatch.warn_of_fallback(f"fused body on {device.type}", why)
        return False
    return True


def is_exact(settings: Kwargs, device: torch.device) -> bool:
    """Whether Inductor, with the user's `settings` and then `EXACT`, keeps eager code's bits."""
    if device.type != "cuda" and (device.type != "cpu" or torch.__version__ < "2.13"):
        return False  # before 2.13, Inductor's C++ drops roundings whatever it is told
    if not EXACT.keys() <= compilation.inductor_options().keys():
        return False
    if any(settings.get(key, value) != value for key, value in EXACT.items()):
        return False  # the user's own choice stands
    plain = {k: v for k, v in settings.items() if k.startswith(("cpp.", "cpu_", "cuda_backend"))}
    return _passes(device, json.dumps(FAST | plain | EXACT))

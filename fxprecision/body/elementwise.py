"""Functions of one element that a CPU rounds otherwise in a vector's body than in its tail.

A GPU runs one routine for every element, so there torch's own kernels stay.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxprecision._torch.dispatcher import OpOverload
from fxprecision.aliases import Args, Kwargs
from fxprecision.body.lowering import Job
from fxprecision.body.safe_ops import Safe
from fxprecision.ir import dtypes
from fxprecision.semantics import calls

NAMES = calls.words(
    """sigmoid silu gelu softplus rsqrt pow exp2 mish elu celu hardswish hardsigmoid glu logit
    log_sigmoid_forward sinh cosh asin acos asinh acosh atanh atan2 erfinv lerp addcmul
    addcdiv logaddexp xlogy hypot _prelu_kernel add sub rsub mul div"""
)
CallTest = Callable[[Args, Kwargs], bool]
_RESHAPING = (torch.ops.aten.glu.default, torch.ops.aten.log_sigmoid_forward.default)
_AT_ONCE = 1 << 22  # float64 values


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return (x * -(0.5**0.5)).erfc_().mul_(x).mul_(0.5)
    return x / (x * x).mul_(0.044715).add_(1).mul_(x).mul_(-((8 / torch.pi) ** 0.5)).exp_().add_(1)


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return x.where(x * beta > threshold, (x * beta).exp_().log1p_().div_(beta))


# From safe ops alone. Other functions run as torch's in float64, where the two roundings differ
# by 2^-29 of fp32's last place.
_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "aten::sigmoid": lambda x: x.neg().exp_().add_(1).reciprocal_(),
    "aten::silu": lambda x: x / x.neg().exp_().add_(1),
    "aten::gelu": _gelu,
    "aten::softplus": _softplus,
}


def _is_real(args: Args, kwargs: Kwargs) -> bool:
    for value in args:  # noqa: SIM110, as a generator costs several times more
        if isinstance(value, Tensor) and value.is_complex():
            return False
    return True


# Whether a call is correctly rounded as it is, by the arguments of the op or of its function.
IS_PLAIN: dict[str, CallTest] = {
    **dict.fromkeys(("add", "sub", "rsub"), lambda _, named: not named or "alpha" not in named),
    **dict.fromkeys(("mul", "div"), _is_real),
    "pow": lambda args, _: len(args) == 2 and type(args[1]) in (int, float) and args[1] == 2,
    "rsqrt": lambda args, _: bool(args) and args[0].dtype is torch.float32,
}


def unsupported_reason(name: str, *args: object, **kwargs: object) -> Safe | None:
    on_cpu = all(value.is_cpu for value in args if isinstance(value, Tensor))
    plain = name in IS_PLAIN and IS_PLAIN[name](args, kwargs)
    return None if on_cpu and not plain else Safe.ROUNDS


def _in_float64(
    op: OpOverload, x: Tensor, rest: Args, named: tuple[tuple[str, object], ...]
) -> Tensor:
    return _FORMULAS.get(op.name(), op)(x.double(), *rest, **dict(named)).to(x.dtype)


@functools.lru_cache(maxsize=64)
def _table(
    op: OpOverload, dtype: torch.dtype, rest: Args, named: tuple[tuple[str, object], ...]
) -> Tensor:
    every = torch.arange(1 << 16, dtype=torch.int32, device="cpu").to(torch.uint16).view(dtype)
    return _in_float64(op, every, rest, named)


def lower(job: Job, x: Any, *rest: Any, **kwargs: Any) -> Any:
    alone = isinstance(x, Tensor) and not (rest and any(isinstance(v, Tensor) for v in rest))
    if not alone or x.dtype not in dtypes.FLOATS or job.op in _RESHAPING:
        return _of_many(job.op, (x, *rest), kwargs)
    shape, named = x.shape, tuple(kwargs.items())
    rows = x if len(shape) == 2 else x.reshape(-1, shape[-1] if shape else 1)
    if x.dtype in dtypes.HALVES:
        rows = rows if rows.stride(1) == 1 else rows.contiguous()
        out = job.kernels.lookup(rows, _table(job.op, x.dtype, rest, named))
    else:
        parts = rows.split(max(1, _AT_ONCE // rows.shape[1]))
        out = torch.cat([_in_float64(job.op, part, rest, named) for part in parts]).contiguous()
    out, strides = out if len(shape) == 2 else out.resize_(shape), x.stride()
    in_order = sorted(strides, reverse=True) == list(strides)
    return out if in_order else torch.empty_like(x).copy_(out)  # torch keeps the layout


def _result_type(op: OpOverload, args: Args, kwargs: Kwargs) -> torch.dtype:
    """Ask torch, on a few values of each operand. It raises for dtypes that do not mix."""
    small = [v.new_ones([min(n, 2) for n in v.shape]) if isinstance(v, Tensor) else v for v in args]
    result = op(*small, **kwargs)
    return (result[0] if isinstance(result, tuple) else result).dtype


def _of_many(op: OpOverload, args: Args, kwargs: Kwargs) -> Tensor | tuple[Tensor, ...]:
    """Run any such op in float64. Complex products are exact there, but for their one sum."""
    dtype = _result_type(op, args, kwargs)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    result = op(*[v.to(wide) if isinstance(v, Tensor) else v for v in args], **kwargs)
    return tuple(r.to(dtype) for r in result) if isinstance(result, tuple) else result.to(dtype)

"""The body's ops as steps that a compiler can fuse, with the very bits of the eager kernels.

Every step is exact or correctly rounded: fp32 arithmetic, casts, maxima, sums of integers, and
reads from a table. So no tiling changes a bit, as long as the compiler keeps each rounding and
contracts nothing. `kernels/cpu/rows.h` and `kernels/gpu/body/rows.py` take the same steps.

Each function returns None for a call that it does not cover, which then stays opaque.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fxprecision._torch import compilation, dispatcher
from fxprecision._torch.dispatcher import OpOverload
from fxprecision._torch.dynamo_hints import specialised
from fxprecision.aliases import Args, Function, Kwargs
from fxprecision.body import custom_op, elementwise, reductions, safe_ops, table
from fxprecision.body.lowering import Dtype
from fxprecision.body.reductions import Dims
from fxprecision.body.table import Row
from fxprecision.ir import dtypes
from fxprecision.kernels.body.reference import GRID_BITS, WIDEST_NORM

_FLOATS = (*dtypes.HALVES, torch.float32)
_MOST_TERMS = 1 << (62 - GRID_BITS)  # a longer sum needs a coarser grid
_NOT_POINTWISE = ("glu", "log_sigmoid_forward", "_to_copy")

Result = Tensor | tuple[Tensor, ...] | None


def _rounded(number: float, dtype: torch.dtype) -> float:
    with dispatcher.real_tensors():
        return float(torch.tensor(number, dtype=dtype, device="cpu"))


def _arithmetic(name: str, x: object, y: object = None, **other: object) -> Tensor | None:
    """A sum, product or quotient, where every device computes it in fp32 and rounds once."""
    tensors = [value for value in (x, y) if isinstance(value, Tensor)]
    if other or not isinstance(x, Tensor) or not isinstance(y, Tensor | int | float):
        return None
    dtype = torch.result_type(x, y)
    # torch's kernels differ in whether they first round a wider operand.
    whole = all(t.dtype in (dtype, torch.bool) or dtype == torch.float32 for t in tensors)
    if dtype not in _FLOATS or not whole or any(t.dtype == torch.float64 for t in tensors):
        return None
    if isinstance(y, Tensor):
        y = y.float()
    elif name != "mul" and dtype in dtypes.HALVES and _rounded(y, dtype) != y:
        return None
    elif name == "div" and (not y or (not x.is_cpu and abs(math.frexp(y)[0]) != 0.5)):
        return None  # CUDA multiplies by the reciprocal
    else:
        y = _rounded(y, torch.float32)
    x = x.float()
    if name == "div":  # in float64, even a compiler's reciprocal rounds to the true quotient
        return (x.double() / (y.double() if isinstance(y, Tensor) else y)).float().to(dtype)
    return (x * y if name == "mul" else x + y if name == "add" else _less(name, x, y)).to(dtype)


def _less(name: str, x: Tensor, y: Tensor | float) -> Tensor:
    return x - y if name == "sub" else y - x


def _cast(x: Tensor, dtype: Dtype = None, **other: object) -> Tensor | None:
    stays = other.get("device") in (None, x.device) and not other.get("pin_memory")
    if not stays or dtype not in _FLOATS or x.dtype == torch.float64 or x.is_complex():
        return None
    return torch.ops.aten._to_copy(x.float(), dtype=dtype, **other)


def _pow(x: Tensor, exponent: object) -> Tensor | None:
    return _arithmetic("mul", x, x) if isinstance(exponent, int | float) and exponent == 2 else None


def _rsqrt(x: Tensor) -> Tensor | None:
    """1 / sqrt(x) on a CPU, and one instruction on a GPU, in torch and in Inductor alike."""
    return x.rsqrt() if x.dtype == torch.float32 else None


def _power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent + 127) << 23).view(torch.float32)


def _total(x: Tensor, axes: list[int], divisor: int) -> Tensor:
    """Sum an fp32 x as integers, on a grid below its largest term. The axes are kept."""
    high, low = x.amax(axes, True), x.amin(axes, True)
    top = torch.maximum(high, -low).abs().view(torch.int32) >> 23
    shift = 127 + GRID_BITS - top
    first, second = _power_of_two(shift >> 1), _power_of_two(shift - (shift >> 1))  # each fits fp32
    wholes = (x * first * second).round().long().sum(axes, True)
    exact = wholes.double() / (first.double() * second.double() * divisor)
    return exact.float().where(top < 255, high + low)


def _sum(
    name: str, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Dtype = None
) -> Tensor | None:
    axes = reductions.axes_of(x, dim)
    count = math.prod(x.shape[axis] for axis in axes)
    if not axes or dtype not in (None, x.dtype, torch.float32) or count >= _MOST_TERMS:
        return None
    total = _total(x.float(), axes, count if name == "mean" else 1).to(dtype or x.dtype)
    return (total if keepdim else total.squeeze(axes)).contiguous()


def _exp(x: Tensor) -> Tensor:
    """For x <= 0, within 2 units in the last place. Results below the normal range become 0."""
    x = x.clamp(min=-88.0)
    n = (x * 1.44269504).round()
    r = (x - n * 0.693359375) + n * 2.12194440e-4
    series = r * (1 / 5040) + 1 / 720
    for term in (1 / 120, 1 / 24, 1 / 6, 0.5, 1.0, 1.0):
        series = series * r + term
    return series * _power_of_two(n.int())


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor | None:
    if not x.dim() or x.shape[dim] >= _MOST_TERMS:
        return None
    top = x.float().amax(dim, True)
    shares = _exp(x.float() - top)
    total = (shares * 2.0**GRID_BITS).round().long().sum(dim, True).double() * 2.0**-GRID_BITS
    shares = shares / total.float().where(top.abs() < math.inf, math.nan)
    return shares.to(torch.float32 if half_to_float else x.dtype).contiguous()


def _norm(
    x: Tensor, shape: list[int], factors: Sequence[Tensor | None], eps: float, centres: bool
) -> tuple[Tensor, ...]:
    """Return the result, the mean and 1 / deviation; or nothing."""
    axes, count, wide = list(range(-len(shape), 0)), math.prod(shape), x.float()
    if count > WIDEST_NORM:
        return ()
    mean = _total(wide, axes, count) if centres else wide
    wide = wide - mean if centres else wide
    variance = _total(wide * wide, axes, count).double()
    inverse = (variance + _rounded(eps, torch.float32)).sqrt().reciprocal().float()
    wide, (weight, bias) = wide * inverse, factors
    wide = wide if weight is None else wide * weight.float()
    wide = wide if bias is None else wide + bias.float()
    return wide.to(x.dtype).contiguous(), mean.contiguous(), inverse.contiguous()


def _layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Result:
    if not (found := _norm(x, shape, (weight, bias), eps, True)):
        return None
    return found[0], *(t.to(reductions.statistics_dtype(x, weight, bias)) for t in found[1:])


def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Result:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _norm(x, shape, (weight, None), eps, False)[::2] or None


def _top_k(x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: object) -> Result:
    if not x.dim():
        return None
    in_order = x.sort(dim=dim, descending=largest, stable=True)
    return tuple(each.narrow(dim, 0, k).contiguous() for each in in_order)


_STEPS: dict[str, Function] = {
    **{name: functools.partial(_arithmetic, name) for name in ("add", "sub", "rsub", "mul", "div")},
    **{name: functools.partial(_sum, name) for name in ("sum", "mean")},
    "_to_copy": _cast,
    "pow": _pow,
    "rsqrt": _rsqrt,
    "_softmax": _softmax,
    "native_layer_norm": _layer_norm,
    "_fused_rms_norm": _rms_norm,
    "topk": _top_k,
}


@functools.lru_cache(maxsize=64)
def _table(
    op: OpOverload, dtype: torch.dtype, device: torch.device, rest: Args, named: Args
) -> Tensor:
    """Return what eager code gives for each of the 65,536 values of a 16-bit dtype."""
    with dispatcher.real_tensors():
        every = torch.arange(1 << 16, dtype=torch.int32).to(torch.uint16).view(dtype).to(device)
        args, kwargs = (every, *rest), dict(named)
        if isinstance(row := table.judge(op, args, kwargs), Row):
            return custom_op.compute(row, op, "auto", False, args, kwargs)  # type: ignore[return-value]
        return op(*args, **kwargs)


def _looked_up(op: OpOverload, x: Tensor, *rest: object, **kwargs: object) -> Tensor | None:
    """Any function of one 16-bit value. A table spares us from matching torch's own routine."""
    name = table.info_of(op).name
    pointwise = torch.Tag.pointwise in op.tags or name in elementwise.NAMES
    constants = all(isinstance(v, int | float | str | None) for v in (*rest, *kwargs.values()))
    if x.dtype not in dtypes.HALVES or not pointwise or not constants or name in _NOT_POINTWISE:
        return None
    values = _table(op, x.dtype, x.device, rest, tuple(kwargs.items()))
    result = compilation.look_up(values, x.view(torch.int16).long() & 0xFFFF)
    return result.contiguous() if x.is_contiguous() else torch.empty_like(x).copy_(result)


def decomposed(op: OpOverload, args: Args, kwargs: Kwargs) -> Result:
    """Trace one call that the table has a row for, or that is in `safe_ops.ROUNDS`."""
    name, _, in_place = table.info_of(op)
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if not args or not isinstance(args[0], Tensor) or len({t.device for t in tensors}) > 1:
        return None
    if any(dispatcher.statically_known_true(t.numel() == 0) for t in tensors):
        return None
    args = tuple(specialised(v) if isinstance(v, torch.SymFloat) else v for v in args)
    result = _STEPS[name](*args, **kwargs) if name in _STEPS else None
    if result is None and (name in elementwise.NAMES or name in safe_ops.ROUNDS):
        result = _looked_up(custom_op.functional(op) if in_place else op, *args, **kwargs)
    if in_place and isinstance(result, Tensor):
        return args[0].copy_(result.to(args[0].dtype))
    return result

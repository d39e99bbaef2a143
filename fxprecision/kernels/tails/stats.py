"""The tails of a loss: the statistics of `softmax_stats`, and the gradient that they lead to."""

from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from fxprecision.ir import dtypes, steps
from fxprecision.ir.spec import Spec
from fxprecision.kernels import reference, softmax_stats
from fxprecision.kernels.problem import ALIGNMENT, LAST_BUCKET, Named, Problem, round_up
from fxprecision.kernels.tails import base
from fxprecision.kernels.tails.base import CHUNK, LIVE, Fragment, Operand, Tail, Trial

Matmul = Callable[..., Tensor]  # from x and a block of the weight to their sums, in `out` if given

# A tile of logits that stays in a CPU's cache. Rows a power of two apart would evict each other.
ROWS, COLUMNS = 1056, 1008

_SUMS = Operand(lambda spec, m, n, k: (m, n), lambda t: t.normal(t.m, t.n), dtypes.FLOATS[:2])
_LABELS = Operand(
    lambda spec, m, n, k: (m,), lambda t: t.normal(t.m, t.n).argmax(1), (torch.int64,)
)


def dtype_of(spec: Spec) -> torch.dtype:
    return torch.float64 if spec.out_dtype == "float64" else torch.float32


def _logits(spec: Spec, sums: Tensor, bias: Tensor | None, per_token: Tensor | None) -> Tensor:
    return reference.logits(spec, sums, bias, per_token).to(dtype_of(spec))


def _height(sums: Tensor) -> int:
    """Return how many whole rows of `sums` stay in cache through the steps."""
    return max(2, ROWS * COLUMNS // max(1, sums.shape[1]))


def tiles_of(
    matmul: Matmul, x: Tensor, weight: Tensor, keep: Tensor | None
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield the rows, columns and raw sums of one tile at a time, each row from left to right.

    The columns are cut at multiples of `COLUMNS`. With `keep`, all the sums are left there.
    """
    width = COLUMNS * max(1, ROWS // max(1, len(x)))
    if keep is not None:
        matmul(x, weight, keep)
    for first in range(0, len(x), ROWS):
        for start in range(0, len(weight), width):
            rows, span = slice(first, first + ROWS), slice(start, start + width)
            yield rows, span, matmul(x[rows], weight[span]) if keep is None else keep[rows, span]


class _LossTail(Tail):
    """The raw sums `keep` or `sums` may be a span of wider rows, and are used where they lie."""

    of_a_loss, splits = True, False

    def check_operands(self, spec: Spec, x: Tensor, weight: Tensor, named: Named) -> None:
        super().check_operands(spec, x, weight, named)
        if any(named[name].stride(1) != 1 for name in ("keep", "sums") if name in named):
            raise ValueError("each row of a loss's raw sums must be contiguous")


class Stats(_LossTail):
    """Returns the statistics as [4, tokens]. Given `keep`, it also leaves the raw sums there."""

    name, sweeps = "stats", True
    operands: ClassVar = {**Tail.operands, "labels": _LABELS, "keep": _SUMS, "live_rows": LIVE}
    required = ("labels",)

    def allocate(self, spec: Spec, x: Tensor, n: int) -> dict[str, Tensor]:
        return {"out": x.new_empty((4, x.shape[0]), dtype=dtype_of(spec))}

    def result(self, spec: Spec, results: dict[str, Tensor], named: Named, n: int) -> Tensor:
        return results["out"]

    def most_tokens(self, problem: Problem) -> int:
        return CHUNK if problem.has("keep") else LAST_BUCKET

    def reference(self, spec: Spec, x: Tensor, weight: Tensor, **named: Tensor) -> Tensor:
        def matmul(x: Tensor, block: Tensor, out: Tensor | None = None) -> Tensor:
            sums = reference.matmul(x, block, spec)
            return sums if out is None else out.copy_(sums)

        bias = named.pop("bias", None)
        named.pop("live_rows", None)

        def compute(x: Tensor, labels: Tensor, **own: Tensor) -> Tensor:
            parts: dict[int, list[Tensor]] = {}
            for rows, span, sums in tiles_of(matmul, x, weight, own.get("keep")):
                each = own["per_token"][rows] if "per_token" in own else None
                logits = _logits(spec, sums, None if bias is None else bias[span], each)
                part = softmax_stats.of_logits(logits, labels[rows] - span.start)
                parts.setdefault(span.start, []).append(part)
            if not parts:
                return x.new_zeros((4, len(x)), dtype=dtype_of(spec))
            stats = softmax_stats.merge(torch.stack([torch.cat(p, 1) for p in parts.values()]))
            if not spec.entropy:
                stats[3].zero_()
            return stats

        if spec.batch_invariant and len(x) > 1:
            return torch.cat(base.row_by_row(compute, x, named), 1)
        return compute(x, **named)

    def fragment(self, problem: Problem) -> Fragment:
        loads, body, *_ = base.logits_fragment(problem)
        if problem.has("keep"):
            body.insert(0, "tl.store(KEEP + rows * sums_row + cols, z, mask=live & real)")
        entropy = problem.spec.entropy
        body.append(f"state = device.fold_stats(state, z, cols, real, label, {entropy})")
        start = (
            "label = tl.load(LABELS + row, mask=row < M, other=-1)",
            "label = tl.where((label >= 0) & (label < N), label, -1).to(tl.int32)",
            "state = device.no_stats(row)",
        )
        end = ("device.store_stats(OUT + part.to(tl.int64) * 4 * M, state, row, M)",)
        return Fragment(loads, body, start, end)


def _some_factors(trial: Trial) -> Tensor:
    """`top` is large enough that no probability overflows under any scale of the logits."""
    factors = trial.normal(trial.m, 5)
    factors[:, 4] *= trial.spec.entropy
    sums = trial.normal(trial.m, 1) * 0 + 5
    one = sums.new_ones(1)
    factors[:, :1] = steps.run(trial.spec.steps, sums, one, one).abs()
    return factors


class StatsGrad(_LossTail):
    """Returns the gradient at the raw sums, as planes that add up to it.

    Torch ops and the CPU give one wide plane. A Triton kernel gives 16-bit ones, ready for tensor
    cores and padded with zeros to whole 128-bit loads: high and low for `grad_dtype` float32.
    Rows beyond `live_rows` are zeros, since cuBLAS cannot skip them.
    With `sums`, which it may overwrite, there is no GEMM.
    """

    name, accumulators = "stats_grad", 1
    operands: ClassVar = {
        **Tail.operands,
        "labels": _LABELS,
        "factors": Operand(lambda spec, m, n, k: (m, 5), _some_factors, dtypes.FLOATS[:2]),
        "sums": _SUMS,
        "live_rows": LIVE,
    }
    required = ("labels", "factors")

    def allocate(self, spec: Spec, x: Tensor, n: int) -> dict[str, Tensor]:
        shape, dtype = (x.shape[0], round_up(n, ALIGNMENT)), dtypes.BY_NAME[spec.grad_dtype]
        if dtype == torch.float32:
            return {name: x.new_empty(shape, dtype=torch.bfloat16) for name in ("out", "out_low")}
        return {"out": x.new_empty(shape, dtype=dtype if dtype in dtypes.HALVES else torch.float32)}

    def result(
        self, spec: Spec, results: dict[str, Tensor], named: Named, n: int
    ) -> tuple[Tensor, ...]:
        return tuple(plane[:, :n] for plane in results.values())

    def reference(self, spec: Spec, x: Tensor, weight: Tensor, **named: Tensor) -> tuple[Tensor]:
        sums = named["sums"] if "sums" in named else reference.matmul(x, weight, spec)
        (grad,) = self.of_sums(softmax_stats.logit_grad, spec, sums, named)
        if "live_rows" in named:
            dead = torch.arange(len(x), device=x.device) >= named["live_rows"]
            grad.masked_fill_(dead[:, None], 0.0)
        return (grad,)

    def of_sums(
        self, logit_grad: Callable[..., Tensor], spec: Spec, sums: Tensor, named: Named
    ) -> tuple[Tensor]:
        """Overwrite `sums` with their gradient. The CPU kernel brings its own `logit_grad`."""
        bias, per_token = named.get("bias"), named.get("per_token")
        if not steps.present(spec.steps, bias is not None) and sums.dtype == dtype_of(spec):
            return (logit_grad(sums, named["labels"], named["factors"]),)
        height = _height(sums)
        for first in range(0, len(sums), height):
            rows = slice(first, first + height)
            each = None if per_token is None else per_token[rows]
            logits = _logits(spec, sums[rows], bias, each)
            grad = logit_grad(logits, named["labels"][rows], named["factors"][rows])
            at = None if steps.is_affine(spec.steps) else sums[rows]
            sums[rows] = steps.pull_back(spec.steps, grad, at, bias, each)[0]
        return (sums,)

    def fragment(self, problem: Problem) -> Fragment:
        loads, body, *_ = base.logits_fragment(problem, slope=True)
        entropy = problem.spec.entropy
        planes = ("OUT", "OUT_LOW") if problem.spec.grad_dtype == "float32" else ("OUT",)
        place = (
            "width = device.padded(N)",
            "at, inside = rows * width + cols, live & (cols < width)",
        )
        body += [
            f"z = device.logit_grad(z, FACTORS, LABELS, rows, cols, live, {entropy})",
            "z = tl.where(real, z * slope, 0.0)",
            *place,
        ]
        if len(planes) == 2:
            body += [
                "high, low = device.split(z, 2)",
                "tl.store(OUT + at, high, mask=inside)",
                "tl.store(OUT_LOW + at, low, mask=inside)",
            ]
        else:
            body.append("tl.store(OUT + at, z.to(OUT.dtype.element_ty), mask=inside)")
        zeros = (f"tl.store({plane} + at, 0.0, mask=inside)" for plane in planes)
        return Fragment(loads, body, skipped=(*place, *zeros))

    def most_tokens(self, problem: Problem) -> int:
        return CHUNK

    def pairs(self, got: tuple[Tensor, ...], want: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        return [(torch.stack(got).double().sum(0), want[0])]

"""What every tail provides, and the operands that they share."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from fxprecision.aliases import Function
from fxprecision.ir import dtypes, steps
from fxprecision.ir.spec import Spec
from fxprecision.ir.steps import COLUMN, FORMULAS, TOKEN, Steps
from fxprecision.kernels.problem import LAST_BUCKET, Named, Problem, Result


class Trial(NamedTuple):
    """The sizes of a check on first use, and its seeded numbers."""

    spec: Spec
    m: int
    n: int
    k: int
    normal: Callable[..., Tensor]  # takes a shape


class Operand(NamedTuple):
    """One named operand. `shape` gets the call's spec, tokens, columns and depth."""

    shape: Callable[[Spec, int, int, int], tuple[int, ...]]
    trial: Callable[[Trial], Tensor]
    dtypes: tuple[torch.dtype, ...] = dtypes.FLOATS


PER_COLUMN = Operand(lambda spec, m, n, k: (n,), lambda t: t.normal(t.n) * 0.1 + 0.5)
PER_TOKEN = Operand(lambda spec, m, n, k: (m,), lambda t: t.normal(t.m).abs() * 0.1 + 0.8)
# How many leading tokens count. Only the device knows, so a kernel may skip the tiles beyond
# them and leave their results unwritten. It is a multiple of `LIVE_UNIT`, or covers them all.
LIVE = Operand(lambda spec, m, n, k: (), lambda t: t.normal() * 0 + (1 << 20), (torch.int32,))
LIVE_UNIT = 128
CHUNK = 4096  # the most tokens whose logits, or their gradients, a GPU holds at one time


class Fragment(NamedTuple):
    """A tail's Triton lines. They see the kernel's operands by their names in capitals.

    `rows` and `cols` are 64-bit indices, and `live` and `real` say which of them exist; all four
    are two-dimensional. `z` is the tile of sums.
    """

    loads: list[str]  # need no sums, so that a second launch runs them before it waits
    body: list[str]
    start: tuple[str, ...] = ()  # around the loop of a tail that `sweeps`
    end: tuple[str, ...] = ()  # `part` numbers the programs that share a token
    skipped: tuple[str, ...] = ()  # in place of the rest, for a tile beyond `live_rows`


class Tail:
    """One way to finish `x @ weight.T`."""

    name: ClassVar[str]
    operands: ClassVar[dict[str, Operand]] = {"bias": PER_COLUMN, "per_token": PER_TOKEN}
    required: ClassVar[tuple[str, ...]] = ()
    routes = False  # one program must see all of a token's columns
    sweeps = False  # each program takes many tiles of columns in turn
    splits = True  # K may be shared among programs
    of_a_loss = False  # it has one default tile for all token counts
    accumulators = 0  # tiles that its fragment holds beside the sums

    def check_spec(self, spec: Spec, columns: int, named: Named) -> None:
        """Raise `ValueError` unless this tail can run `spec`."""
        if (spec.routing is not None) != self.routes:
            raise ValueError(
                f"the {self.name} kernel cannot run a spec with{'out' * self.routes} routing"
            )
        if across := [step.op for step in spec.steps if FORMULAS[step.op].slope is None]:
            raise ValueError(f"{across[0]} reads a whole row, and can only be a step of routing")
        require(spec.steps, named, {COLUMN: "bias", TOKEN: "per_token"})

    def check_operands(self, spec: Spec, x: Tensor, weight: Tensor, named: Named) -> None:
        """Raise unless each named operand has the shape, dtype and device that kernels assume."""
        for name in self.required:
            if name not in named:
                raise ValueError(f"the {self.name} kernel needs {name}")
        for name, tensor in named.items():
            operand = self.operands[name]
            shape = operand.shape(spec, x.shape[0], *weight.shape)
            if tensor.shape != shape:
                raise ValueError(f"expected a {name} of shape {shape}, got {tuple(tensor.shape)}")
            if tensor.dtype not in operand.dtypes:
                kinds = ", ".join(map(dtypes.name, operand.dtypes))
                raise TypeError(f"expected {name} in {kinds}, got {tensor.dtype}")
            if not (x.is_cpu and tensor.is_cpu) and tensor.device != x.device:
                raise ValueError(f"operands are on both {x.device} and {tensor.device}")

    def allocate(self, spec: Spec, x: Tensor, n: int) -> dict[str, Tensor]:
        """Return the empty results by name."""
        raise NotImplementedError

    def result(self, spec: Spec, results: dict[str, Tensor], named: Named, n: int) -> Result:
        """Return what the caller gets, once a kernel has filled `results`."""
        raise NotImplementedError

    def reference(self, spec: Spec, x: Tensor, weight: Tensor, **named: Tensor) -> Result:
        """Compute the same in torch ops."""
        raise NotImplementedError

    def fragment(self, problem: Problem) -> Fragment:
        raise NotImplementedError

    def pairs(self, got: Any, want: Any) -> list[tuple[Tensor, Tensor]]:
        """Return the parts of a kernel's result and of its reference that must each agree."""
        return [(got, want)]

    def most_tokens(self, problem: Problem) -> int:
        """Return the last bucket in which a GPU can be given this problem."""
        return LAST_BUCKET

    def comes_padded(self, x: Tensor) -> bool:
        """Whether x is known to go on, in zeros, to the next boundary of its contiguous axis."""
        return False


def require(chain: Steps, named: Named, operands: dict[str, str]) -> None:
    """Raise unless the call has each operand that the steps read."""
    for step in steps.present(chain, False):
        if (kind := step.reads()) and operands.get(kind) not in named:
            raise ValueError(
                f"the step {step} needs a value for each {kind}, and the call has none"
            )


def literal(value: object) -> str:
    return f'float("{value}")' if str(value) in ("inf", "-inf", "nan") else str(value)


def vector_loads(problem: Problem, **kinds: str) -> list[str]:
    """Lines that load each of these operands that the call has, by `TOKEN` or by `COLUMN`."""
    where = {COLUMN: "cols, mask=real", TOKEN: "rows, mask=live"}
    return [
        f"{name} = tl.load({name.upper()} + {where[kind]}, other=1.0).to(tl.float32)"
        for name, kind in kinds.items()
        if problem.has(name)
    ]


def step_lines(
    problem: Problem, chain: Steps, tile: str, column: str, real: str = "real", slope: bool = False
) -> list[str]:
    """Lines that run `chain` on `tile`; with `slope`, a variable of that name is the derivative."""
    lines = ["slope = 1.0"] * slope
    for step in steps.present(chain, problem.has(column)):
        value = {COLUMN: column, TOKEN: "per_token", None: literal(step.value)}[step.reads()]
        formula, words = FORMULAS[step.op], {"v": tile, "c": value, "real": real}
        lines.append(f"{tile} = {formula.triton.format(**words)}")
        if slope and formula.slope not in (None, "1.0"):
            lines.append(f"slope = slope * {str(formula.slope).format(**words)}")
    return lines


def logits_fragment(problem: Problem, slope: bool = False) -> Fragment:
    """The lines that turn the sums `z` into finished logits."""
    spec = problem.spec
    body = step_lines(problem, spec.steps, "z", "bias", slope=slope)
    if spec.out_dtype != "float32":
        body.append(f"z = z.to(tl.{spec.out_dtype}).to(tl.float32)")
    return Fragment(vector_loads(problem, bias=COLUMN, per_token=TOKEN), body)


def row_by_row(compute: Function, x: Tensor, per_row: Named) -> list[Any]:
    """Call `compute` on each row of x alone, which makes torch ops batch-invariant."""
    return [
        compute(x[i : i + 1].clone(), **{name: t[i : i + 1] for name, t in per_row.items()})
        for i in range(len(x))
    ]

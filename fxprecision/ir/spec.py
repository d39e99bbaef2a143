"""The description of one fused GEMM: everything that decides its values and its kernel.

A spec travels as a string argument of the op, because Inductor's cache key covers arguments but
neither `node.meta` nor an op's Python body. The string carries the package version for the same
reason. Exported programs store it, so a field's default may never change.
"""

import dataclasses
import functools
import json
from dataclasses import dataclass
from typing import Any

import torch

from fxprecision import __version__
from fxprecision.aliases import Json
from fxprecision.errors import suggest
from fxprecision.ir import dtypes, steps
from fxprecision.ir.steps import BIAS, Step, Steps

SCHEMA = 2  # of the string. Those of 0.1.0 state none, and count as 1
MAX_EXPERTS = 4096  # one program holds a token's every score
KERNELS = ("auto", "triton", "torch")


@dataclass(frozen=True)
class Routing:
    """From finished logits to expert ids and top-k weights.

    Experts are ranked by `choice(logits)`, where a `bias` step adds the selection bias. With
    groups, each scores the sum of its `group_top` best, and experts outside the best `top_groups`
    rank as `fill`. The weights are `final` of the chosen entries of `values(logits)`, or of the
    ranked numbers themselves if `values` is None.

    Ids come best first. The lowest id wins a tie, among groups too. NaN ranks above infinity.
    """

    top_k: int
    choice: Steps = ()
    values: Steps | None = None
    final: Steps = ()
    groups: int = 1
    top_groups: int = 1
    group_top: int = 1
    fill: float = float("-inf")
    out_dtype: str = "float32"
    keep_logits: bool = True

    def all_steps(self) -> Steps:
        return (*self.choice, *(self.values or ()), *self.final)

    def unsupported_reason(self, experts: int) -> str | None:
        """Return why the kernels cannot route among `experts` in this way, if they cannot."""
        if experts > MAX_EXPERTS:
            return f"{experts} experts are more than the limit of {MAX_EXPERTS}"
        if not 1 <= self.top_k <= experts:
            return f"top_k must be from 1 to the {experts} experts, got {self.top_k}"
        if self.groups < 1 or experts % self.groups or self.groups > 64:
            return f"groups must divide the {experts} experts and be at most 64, got {self.groups}"
        if not 1 <= self.top_groups <= self.groups:
            return f"top_groups must be from 1 to {self.groups}, got {self.top_groups}"
        if not 1 <= self.group_top <= experts // self.groups:
            return f"a group of {experts // self.groups} has no best {self.group_top}"
        return None


@dataclass(frozen=True)
class Spec:
    """Round the operands, multiply exactly, accumulate, run `steps`, store as `out_dtype`."""

    x_casts: tuple[str, ...] = ()
    w_casts: tuple[str, ...] = ()
    accumulate: str = "float32"
    fp32_terms: int = 3  # bf16 terms that stand for an fp32 operand: 3 are exact, 2 keep 16 bits
    steps: Steps = (BIAS,)
    out_dtype: str = "float32"
    routing: Routing | None = None
    entropy: bool = False  # for log-probs
    grad_dtype: str = "float32"
    rounded_later: bool = False  # the result is a part of a sum that will be stored in 16 bits
    batch_invariant: bool = False
    whole_rows: bool = False  # log-probs get the bits of torch's `log_softmax` of the logits
    kernel: str = "auto"
    autotune: bool = False
    role: str = ""  # who calls: "router", "lm_head", "body", "grad" or, for a direct call, nobody
    policy: str = ""  # the fingerprint of the policy behind this call

    def replace(self, **changes: Any) -> "Spec":
        return dataclasses.replace(self, **changes)

    def encode(self) -> str:
        fields = {**_changed(self), "schema": SCHEMA, "version": __version__}
        return json.dumps(fields, separators=(",", ":"))

    def all_steps(self) -> Steps:
        return (*self.steps, *(self.routing.all_steps() if self.routing else ()))

    def raw(self) -> "Spec":
        """The spec of the matmul alone, as accumulated."""
        return self.replace(steps=(), out_dtype=self.accumulate, routing=None, entropy=False)

    def backward(self, operand_casts: tuple[str, ...], out_dtype: str) -> "Spec":
        """The spec of a backward GEMM: the gradient times one of this GEMM's operands."""
        wide = self.accumulate == "float64"
        return Spec(
            x_casts=() if wide and self.grad_dtype == "float32" else (self.grad_dtype,),
            w_casts=operand_casts,
            accumulate="float64" if wide or self.grad_dtype == "float64" else "float32",
            fp32_terms=2,
            steps=(),
            out_dtype=out_dtype,
            kernel=self.kernel,
            autotune=self.autotune,
            role="grad",
        )

    def may_be_a_router(self, columns: int) -> bool:
        """Whether a GEMM with so many columns may be choosing experts."""
        return self.role == "router" or columns <= MAX_EXPERTS

    def is_backward(self) -> bool:
        return self.role == "grad"

    def sums_by_k_alone(self) -> bool:
        """Whether the order of summation may not follow N either, which can count keys here."""
        return self.role == "body"

    def has_coarse_gradient(self) -> bool:
        """Whether this is a backward GEMM that starts from 16-bit values, or ends in them."""
        names = (*self.x_casts, self.out_dtype)
        narrow = any(dtypes.BY_NAME[name] in dtypes.HALVES for name in names)
        return self.is_backward() and (narrow or self.rounded_later)

    def cublas_bound(self) -> float | None:
        """Return the relative error that cuBLAS may have here, or None if it may not run.

        Its tensor cores truncate as they add, so it is less exact than our kernels. A router's
        choice can turn on that, and gets no allowance. A 16-bit gradient hides it.
        """
        if self.kernel != "auto" or self.batch_invariant or self.needs_float64():
            return None
        if self.has_coarse_gradient():
            return 2e-4
        return 2e-5 if self.role in ("lm_head", "grad") else 2e-6

    def x_roundings(self, stored: torch.dtype) -> list[torch.dtype]:
        return dtypes.roundings(stored, [dtypes.BY_NAME[name] for name in self.x_casts])

    def w_roundings(self, stored: torch.dtype) -> list[torch.dtype]:
        return dtypes.roundings(stored, [dtypes.BY_NAME[name] for name in self.w_casts])

    def needs_float64(self) -> bool:
        outputs = (self.accumulate, self.out_dtype, self.routing and self.routing.out_dtype)
        return "float64" in outputs or Step("cast", "float64") in self.all_steps()


def _changed(record: Spec | Routing) -> Json:
    values = {f.name: (getattr(record, f.name), f.default) for f in dataclasses.fields(record)}
    return {
        name: _changed(value) if isinstance(value, Routing) else value
        for name, (value, default) in values.items()
        if value != default
    }


def _frozen(fields: Json) -> Json:
    lists = {name: value for name, value in fields.items() if isinstance(value, list)}
    as_steps = {k: tuple(Step(*v) if isinstance(v, list) else v for v in lists[k]) for k in lists}
    return fields | as_steps


@functools.lru_cache(maxsize=1024)
def decode(text: str) -> Spec:
    """Read a spec of this or an earlier schema. Raises `ValueError` for anything else."""
    try:
        fields = _frozen(json.loads(text))
        schema, writer = fields.pop("schema", 1), fields.pop("version")
        if schema > SCHEMA:
            raise ValueError(
                f"this op was written by fxprecision {writer} in schema {schema}, but "
                f"{__version__} reads only up to schema {SCHEMA}; upgrade fxprecision"
            )
        if schema == 1 and fields.get("role") == "grad":
            fields["fp32_terms"] = 2
        if "routing" in fields:
            fields["routing"] = Routing(**_frozen(fields["routing"]))
        spec = Spec(**fields)
    except (AttributeError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"not a spec of fxprecision ({error}): {text[:200]!r}") from None
    for step in spec.all_steps():
        steps.check(step)
    named = [*spec.x_casts, *spec.w_casts, spec.accumulate, spec.out_dtype, spec.grad_dtype]
    for name in (*named, *([spec.routing.out_dtype] if spec.routing else ())):
        if name not in dtypes.BY_NAME:
            raise ValueError(f"unknown dtype {name!r} in a spec; {suggest(name, dtypes.BY_NAME)}")
    return spec

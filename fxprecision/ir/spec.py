"""The description of one fused GEMM: everything that decides its values and its kernel.

A spec travels as a string argument of the op, because Inductor's cache key covers arguments but
neither `node.meta` nor an op's Python body. The string carries the package version for the same
reason.
"""

import dataclasses
import functools
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fxprecision import __version__
from fxprecision.ir import dtypes

KERNELS = ("auto", "triton", "torch")


class Step(NamedTuple):
    """One step of an epilogue. `steps.py` defines each `op`."""

    op: str
    value: Any = None

    def __str__(self) -> str:
        return self.op if self.value is None else f"{self.op}({self.value})"


Steps = tuple[Step, ...]
BIAS = Step("bias")


def cast_step(dtype: torch.dtype) -> Step:
    return Step("cast", dtypes.name(dtype))


def softcap_steps(cap: float) -> Steps:
    return Step("div", float(cap)), Step("tanh"), Step("mul", float(cap))


@dataclass(frozen=True)
class Routing:
    """From finished logits to expert ids and mixing weights.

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


@dataclass(frozen=True)
class Spec:
    """Round the operands, multiply exactly, accumulate, run `steps`, store as `out_dtype`."""

    x_casts: tuple[str, ...] = ()
    w_casts: tuple[str, ...] = ()
    accumulate: str = "float32"
    steps: Steps = (BIAS,)  # `bias` does nothing where the call has no bias
    out_dtype: str = "float32"
    routing: Routing | None = None
    entropy: bool = False  # for log-probs
    grad_dtype: str = "float32"
    batch_invariant: bool = False
    kernel: str = "auto"
    autotune: bool = False
    role: str = ""  # "router", "lm_head", "grad" for a backward GEMM, or empty for a direct call
    policy: str = ""  # the fingerprint of the policy behind this call

    def replace(self, **changes: Any) -> "Spec":
        return dataclasses.replace(self, **changes)

    def encode(self) -> str:
        return json.dumps({**_changed(self), "version": __version__}, separators=(",", ":"))

    def x_roundings(self, stored: torch.dtype) -> list[torch.dtype]:
        return dtypes.roundings(stored, [dtypes.BY_NAME[name] for name in self.x_casts])

    def w_roundings(self, stored: torch.dtype) -> list[torch.dtype]:
        return dtypes.roundings(stored, [dtypes.BY_NAME[name] for name in self.w_casts])

    def needs_float64(self) -> bool:
        steps = (*self.steps, *(self.routing.all_steps() if self.routing else ()))
        outputs = (self.out_dtype, self.routing and self.routing.out_dtype)
        return "float64" in (self.accumulate, *outputs) or Step("cast", "float64") in steps


def _changed(record: Spec | Routing) -> dict[str, Any]:
    values = {f.name: (getattr(record, f.name), f.default) for f in dataclasses.fields(record)}
    return {
        name: _changed(value) if isinstance(value, Routing) else value
        for name, (value, default) in values.items()
        if value != default
    }


def _frozen(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: tuple(Step(*v) if isinstance(v, list) else v for v in value)
        if isinstance(value, list)
        else value
        for name, value in fields.items()
    }


@functools.lru_cache(maxsize=1024)
def decode(text: str) -> Spec:
    fields = _frozen(json.loads(text))
    del fields["version"]
    if "routing" in fields:
        fields["routing"] = Routing(**_frozen(fields["routing"]))
    return Spec(**fields)

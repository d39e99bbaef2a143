"""One router or head of a serving engine, under its rule.

An engine's layers are known classes, so nothing is detected or traced. A layer hands its operands
to `Governed.run`, together with the engine's own kernel wherever that meets the rule.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxprecision.engines.settings import Settings
from fxprecision.ir import dtypes
from fxprecision.ir.spec import decode
from fxprecision.kernels import dispatch, reference
from fxprecision.kernels.gpu import cublas, tuning
from fxprecision.kernels.problem import Problem, bucket, buckets
from fxprecision.ops.gemm import linear
from fxprecision.ops.rules import entry
from fxprecision.policy.model import Rule, rule_for
from fxprecision.report.sites import Site
from fxprecision.semantics import region

QUANTISED = "its weight is quantised, and is never forced to a float"


class Governed:
    """One site under its rule. `kernels` are those that have really run it."""

    def __init__(self, site: Site, rule: Rule, settings: Settings, engine: str) -> None:
        self.site, self.rule, self.kernels = site, rule, list[str]()
        weight, result = (dtypes.BY_NAME[site.before[part]] for part in ("weight", "logits"))
        recipe = region.make_recipe(rule, settings.policy, weight, result)
        self.spec, self.chain = decode(recipe.spec).replace(kernel=settings.kernel), recipe.chain
        self.bias_dtype, self._text = recipe.bias_dtype, self.spec.encode()
        self._engine = engine
        self._tuned: dict[int, bool] = {}
        self._seen: set[tuple[int, bool]] = set()

    def is_plain(self, x: Tensor, weight: Tensor, out_dtype: torch.dtype) -> bool:
        """Whether the rule asks a GPU for no more than this matmul, summed in fp32."""
        spec = self.spec
        rounds = spec.x_roundings(x.dtype) or spec.w_roundings(weight.dtype)
        allowed = spec.cublas_bound() is not None and cublas.sums_in_fp32(weight)
        return allowed and not rounds and self.chain[0] == out_dtype

    def is_tuned_faster(self, x: Tensor, weight: Tensor) -> bool:
        """Whether `bench --tune` found our kernel ahead of `mm(out_dtype=)` at this size."""
        if not self._tuned:
            problem = Problem.of("store", self.spec, x, weight, {})
            for size in buckets():
                self._tuned[size] = tuning.beats_cublas(problem.with_tokens(size), x.device)
        return self._tuned[bucket(len(x))]

    def run(
        self, x: Tensor, weight: Tensor, bias: Any, theirs: Callable[[], Tensor] | None
    ) -> Tensor:
        """Return the GEMM's result in the first dtype of the rule's chain."""
        if (kind := (bucket(len(x)), theirs is None)) in self._seen:
            return entry(linear)(x, weight, bias, self._text) if theirs is None else theirs()
        if theirs is not None and any(self._tuned.values()):
            # Ours serves other token counts, and `warm_up` knows only the sites that have run.
            entry(linear)(x, weight, bias, self._text)
        with dispatch.observed() as served:
            logits = entry(linear)(x, weight, bias, self._text) if theirs is None else theirs()
        if logits.dtype != self.chain[0]:
            raise RuntimeError(
                f"{self._engine}'s kernel gave {self.site.weight} logits in {logits.dtype}"
            )
        self._seen.add(kind)
        self.kernels += (
            [call.kernel for call in served] if theirs is None else [f"{self._engine}'s"]
        )
        return logits

    def finished(self, logits: Tensor) -> Tensor:
        return reference.rounded(logits, list(self.chain[1:]))


def govern_site(site: Site, settings: Settings, engine: str, quantised: bool) -> Governed | None:
    """Match a site to its rule, and fill in its report. Returns None if it is left as it is."""
    policy = settings.policy
    if (rule := rule_for(policy, site.role, site.module)) is None:
        return None
    site.rule = f"rule {policy.rules.index(rule) + 1}"
    if quantised:
        site.skip(QUANTISED)
        return None
    governed = Governed(site, rule, settings, engine)
    x, weight = (dtypes.BY_NAME[site.before[part]] for part in ("input", "weight"))
    site.status, site.reason, site.op = "applied", None, "linear"
    site.after = {
        "input": dtypes.name([x, *governed.spec.x_roundings(x)][-1]),
        "weight": dtypes.name([weight, *governed.spec.w_roundings(weight)][-1]),
        "logits": dtypes.name(governed.chain[-1]),
    }
    return governed

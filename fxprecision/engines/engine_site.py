"""One router or head of a serving engine, under its rule.

An engine's layers are found in its tree of modules, so nothing is traced. A layer hands its
operands to `EngineSite.run`, together with the engine's own kernel wherever that meets the rule.
"""

import hashlib
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from fxprecision.engines.settings import Settings
from fxprecision.errors import CoverageError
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


class EngineSite:
    """One site under its rule.

    Attributes:
        kernels: Those that have really run it.
        unproved: Whether a router's logits are yet to be seen where the experts are chosen.
        last: Until then, the logits of its last call.
    """

    def __init__(self, site: Site, rule: Rule, settings: Settings, engine: str) -> None:
        self.site, self.rule, self.kernels = site, rule, list[str]()
        weight, result = (dtypes.BY_NAME[site.before[part]] for part in ("weight", "logits"))
        recipe = region.make_recipe(rule, settings.policy, weight, result)
        self.spec, self.chain = decode(recipe.spec).replace(kernel=settings.kernel), recipe.chain
        self.bias_dtype, self._text = recipe.bias_dtype, self.spec.encode()
        self._engine = engine
        self._tuned: dict[int, bool] = {}
        self._seen: set[tuple[int, bool]] = set()
        self.unproved, self.last = site.role == "router", cast(Tensor | None, None)

    def kind(self) -> str:
        """Return a text that is the same for all sites which compute alike, in any process."""
        text = f"{self._text} {self.chain}"
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def prove_read(self, logits: Tensor) -> None:
        """Raise if the logits that experts are chosen by are not this gate's, or have lost bits."""
        if not self.unproved or not logits.numel():
            return
        own, problem = self.last, None
        # While a CUDA graph is captured, values cannot be read.
        blind = logits.is_cuda and torch.cuda.is_current_stream_capturing()
        if own is None:
            problem = "its experts are chosen by logits that the model computes in another way"
        elif not dtypes.holds(logits.dtype, own.dtype):
            problem = f"the model rounds its logits to {dtypes.name(logits.dtype)} after the gate"
        elif not blind:
            for half in (torch.float16, torch.bfloat16):
                if dtypes.fits(logits, half) and not dtypes.fits(own, half):
                    problem = f"the model rounds its logits to {dtypes.name(half)} after the gate"
            blind = not own.any()  # a warm-up on zeros shows nothing
        if problem:
            remedy = "name it under `ignore`, or give its rule that output_dtype, to go on"
            raise CoverageError([f"{self.site.weight} is outside the policy: {problem}; {remedy}"])
        self.unproved, self.last = blind, own if blind else None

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


def site_under_policy(
    site: Site, settings: Settings, engine: str, quantised: bool
) -> EngineSite | None:
    """Match a site to its rule, and fill in its report. Returns None if it is left as it is."""
    policy = settings.policy
    if (rule := rule_for(policy, site.role, site.module)) is None:
        return None
    site.rule = f"rule {policy.rules.index(rule) + 1}"
    if quantised:
        site.skip(QUANTISED)
        return None
    governed = EngineSite(site, rule, settings, engine)
    x, weight = (dtypes.BY_NAME[site.before[part]] for part in ("input", "weight"))
    site.status, site.reason, site.op = "applied", None, "linear"
    site.after = {
        "input": dtypes.name([x, *governed.spec.x_roundings(x)][-1]),
        "weight": dtypes.name([weight, *governed.spec.w_roundings(weight)][-1]),
        "logits": dtypes.name(governed.chain[-1]),
    }
    return governed

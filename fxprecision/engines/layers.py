"""A router or head of a serving engine under its rule, and what their layers share.

An engine's layers are found in its tree of modules, so nothing is traced. A layer hands its
operands to `EngineSite.run`, together with the engine's own kernel wherever that meets the rule.

A gate does that through an opaque op, so that a compiled graph fixes no choice of kernel, skips no
rounding and hides no call. The op knows a gate by its rule and its weight, so identical layers give
identical graphs.
"""

import functools
import hashlib
import weakref
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from fxprecision.aliases import Layer
from fxprecision.binding.runtime import forwards
from fxprecision.engines.settings import Settings
from fxprecision.errors import CoverageError
from fxprecision.ir import dtypes
from fxprecision.ir.spec import decode
from fxprecision.kernels import dispatch, reference
from fxprecision.kernels.gpu import cublas, tuning
from fxprecision.kernels.gpu.hardware import is_capturing
from fxprecision.kernels.problem import Problem, bucket, buckets
from fxprecision.ops.gemm import as_rows, linear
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
        blind = is_capturing(logits.device)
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
        self, x: Tensor, weight: Tensor, bias: Tensor | None, theirs: Callable[[], Tensor] | None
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
        self.kernels += [f"{self._engine}'s"] if theirs else [call.kernel for call in served]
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
    engine_site = EngineSite(site, rule, settings, engine)
    x, weight = (dtypes.BY_NAME[site.before[part]] for part in ("input", "weight"))
    site.status, site.reason, site.op = "applied", None, "linear"
    site.after = {
        "input": dtypes.name([x, *engine_site.spec.x_roundings(x)][-1]),
        "weight": dtypes.name([weight, *engine_site.spec.w_roundings(weight)][-1]),
        "logits": dtypes.name(engine_site.chain[-1]),
    }
    return engine_site


OwnKernel = Callable[[Layer, Tensor, Tensor | None], Callable[[], Tensor] | None]

_gates: dict[str, weakref.WeakSet[Layer]] = {}  # by `EngineSite.kind`
_by_weight: weakref.WeakValueDictionary[tuple[str, int], Layer] = weakref.WeakValueDictionary()


def is_quantised(layer: Layer) -> bool:
    method = getattr(layer, "quant_method", None)
    plain = ("Unquantized", "PackWeight", "NoneType")
    return not any(kind.__name__.startswith(plain) for kind in type(method).__mro__)


def swap(layer: Layer, overrides: type) -> None:
    """Give a layer the methods of `overrides`. Its `stock` is then its class as it was."""
    if not hasattr(layer, "stock"):
        layer.__class__ = _subclass(layer.__class__, overrides)


@functools.cache
def _subclass(base: type, overrides: type) -> type:
    methods = {name: value for name, value in vars(overrides).items() if callable(value)}
    return forwards.subclass(base, {**methods, "stock": base})


class Unpacked:
    """Overrides for a `quant_method`, which on a CPU may pack the weight in a layout of its own."""

    def process_weights_after_loading(self: Layer, layer: Layer) -> None:
        if not layer.weight.is_cpu:
            self.stock.process_weights_after_loading(self, layer)


def register_gate(
    gate: Layer, engine_site: EngineSite, own_kernel: OwnKernel | None = None
) -> None:
    """Let `gate_logits` serve a gate. `own_kernel` offers the engine's way, where that will do."""
    gate.fxprecision, gate.fxprecision_kind = engine_site, engine_site.kind()
    gate.fxprecision_kernel = own_kernel
    _gates.setdefault(gate.fxprecision_kind, weakref.WeakSet()).add(gate)


def _gate_of(weight: Tensor, kind: str) -> Layer | None:
    """Return the gate that holds this weight, or None if an offloader has passed a copy."""
    address = weight.data_ptr()
    gate = _by_weight.get((kind, address))
    if gate is None or gate.weight.data_ptr() != address:
        gate = next((each for each in _gates[kind] if each.weight.data_ptr() == address), None)
        _by_weight.update({} if gate is None else {(kind, address): gate})
    return gate


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    if (gate := _gate_of(weight, kind)) is None:
        engine_site, theirs = next(iter(_gates[kind])).fxprecision, None
    else:
        engine_site, offer = gate.fxprecision, gate.fxprecision_kernel
        theirs = offer and offer(gate, x, bias)
    logits = engine_site.finished(engine_site.run(x, weight, bias, theirs))
    if engine_site.unproved:
        engine_site.last = logits
    return logits


def _fake_logits(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    dtype = next(iter(_gates[kind])).fxprecision.chain[-1]
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype)


def _read(logits: Tensor, weight: Tensor, kind: str) -> Tensor:
    if (gate := _gate_of(weight, kind)) is not None:
        gate.fxprecision.prove_read(logits)
    return logits.clone()


_library = torch.library.Library("fxprecision", "FRAGMENT")
_library.define("engine_gate(Tensor x, Tensor weight, Tensor? bias, str kind) -> Tensor")
_library.impl("engine_gate", _logits, "CompositeExplicitAutograd")
torch.library.register_fake("fxprecision::engine_gate", _fake_logits, lib=_library)
_library.define("engine_read(Tensor logits, Tensor weight, str kind) -> Tensor")
_library.impl("engine_read", _read, "CompositeExplicitAutograd")
torch.library.register_fake(
    "fxprecision::engine_read", lambda logits, *_: torch.empty_like(logits), lib=_library
)


def gate_logits(gate: Layer, x: Tensor, bias: Tensor | None) -> Tensor:
    """Return [..., experts] for x of [..., hidden], under the gate's rule."""
    logits = torch.ops.fxprecision.engine_gate(as_rows(x), gate.weight, bias, gate.fxprecision_kind)
    return logits if x.dim() == 2 else logits.view(*x.shape[:-1], logits.shape[-1])


def as_read(gate: Layer, logits: Tensor) -> Tensor:
    """Pass on the logits that experts are chosen by, and at first hold them to the rule."""
    if torch.compiler.is_compiling():
        return torch.ops.fxprecision.engine_read(logits, gate.weight, gate.fxprecision_kind)
    gate.fxprecision.prove_read(logits)
    return logits

"""What a policy does to a site's region: one definition, for graphs and for eager code.

The rule looks at one call at a time and never ahead, so that it can run as the model does. Each
value that comes from a site's GEMM carries a `Tag`, which says how far along it is and which dtype
the unmodified model would have given it. Dynamo traces this module when it compiles a bound model.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxprecision import serialization
from fxprecision._torch.dispatcher import statically_known_true
from fxprecision.ir import dtypes
from fxprecision.ir.spec import Spec
from fxprecision.ir.steps import cast_step
from fxprecision.policy.model import Policy, Rule, body_rules
from fxprecision.semantics import calls
from fxprecision.semantics.calls import Call

LOGITS = 0  # from the GEMM to the finished logits
SCORES = 1  # from there to the selection
WEIGHTS = 2  # what was selected
DERIVED = 3  # past the region, such as a loss: left alone, but possibly wider than it was
BACK = 4  # the call mixes with the rest of the model, and gets the dtypes that it had
FREE = 5  # the call takes the values as they are, and its result is no concern of the site

_FP32_UNDER_CUDA_AUTOCAST = ("softmax", "log_softmax", "sum", "exp", "softplus", "pow", "norm")


@serialization.stored
class Recipe(NamedTuple):
    """A rule, resolved for the dtypes at one call."""

    role: str
    spec: str
    chain: tuple[torch.dtype, ...]
    replaces_casts: bool
    bias_dtype: torch.dtype | None  # None leaves the selection bias as the model has it


class Tag(NamedTuple):
    recipe: Recipe
    phase: int
    original: torch.dtype


def make_recipe(rule: Rule, policy: Policy, weight: torch.dtype, result: torch.dtype) -> Recipe:
    """Resolve `rule` for a GEMM whose weight holds `weight` values and which gave `result`."""
    rounding = () if rule.weight_dtype == "keep" else (rule.weight_dtype,)
    named = {**dtypes.BY_NAME, "native": dtypes.BY_NAME.get(rule.weight_dtype, weight)}
    compute = dtypes.name(named[rule.compute_dtype])
    chain = tuple(named[name] for name in rule.output_dtype) or (result,)
    spec = Spec(
        x_casts=(compute,),
        w_casts=(*rounding, compute),
        accumulate="float64" if compute == "float64" else "float32",
        out_dtype=dtypes.name(chain[0]),
        grad_dtype=rule.grad_dtype,
        batch_invariant=rule.batch_invariant,
        whole_rows=rule.batch_invariant and bool(body_rules(policy)),
        role=rule.role,
        policy=policy.fingerprint,
    )
    if spec.accumulate != spec.out_dtype:
        spec = spec.replace(steps=(*spec.steps, cast_step(chain[0])))
    bias = {**named, "keep": None, "logits": chain[-1]}[rule.bias_dtype]
    return Recipe(rule.role, spec.encode(), chain, bool(rule.output_dtype), bias)


def _is_one(size: int | torch.SymInt) -> bool:
    return statically_known_true(size == 1)


def covers(own: Tensor, other: Tensor) -> bool:
    """Whether `other` adds no axis and no length to `own` when the two are combined."""
    for back in range(1, other.dim() + 1):
        if not _is_one(other.shape[-back]) and (back > own.dim() or _is_one(own.shape[-back])):
            return False
    return True


def _spreads(own: list[Tensor], others: list[Tensor]) -> bool:
    """Whether the call broadcasts a site's values over something larger, such as the experts."""
    return any(not any(covers(tensor, other) for tensor in own) for other in others)


def leading_phase(own: list[Tensor], phases: list[int]) -> int:
    """Return the furthest phase among the operands that are as large as the others.

    So `logits - logits.max()` is still logits, although the maximum is further along.
    """
    pairs = list(zip(own, phases, strict=False))
    return max([p for t, p in pairs if all(covers(t, other) for other in own)] or phases)


def outcome(
    role: str, call: Call, phase: int, own: list[Tensor], others: list[Tensor], picks: bool
) -> int:
    """Return the phase of a call's result, or `BACK` or `FREE`.

    `own` are its operands from the site, with their `leading_phase`; `others` are its other
    floating operands. `picks` is `calls.picks_columns`.
    """
    name, router = call.name, role == "router"
    if name in calls.GEMMS or name in calls.NEWS:
        return BACK
    if picks:
        return WEIGHTS if router and phase < DERIVED else DERIVED
    if name in calls.VIEWS or name in calls.LIKES or name in calls.JOINS:
        return BACK if phase == WEIGHTS and name in calls.SPREADS else phase
    if name in calls.SCATTERS:
        return BACK if name == "index_add" and others else phase
    if "::" in name:
        return BACK if phase == WEIGHTS else FREE
    if name in calls.LOSSES:
        return DERIVED
    if _spreads(own, others):
        return BACK
    if phase == DERIVED:
        return DERIVED
    if name in calls.STEPS or (name == "sigmoid" and not router):
        return phase
    if not router:
        return DERIVED
    if name in calls.SELECTIONS or name in calls.GATHERS:  # along the tokens too: experts choose
        return WEIGHTS if own[0].dim() > 0 and len(call.args) + len(call.kwargs) > 1 else DERIVED
    if name in calls.SCORINGS or (
        name in calls.REDUCTIONS
        and (calls.keeps_axes(call) or calls.along_last(call, own[0].dim()))
    ):
        return max(phase, SCORES)
    return BACK if phase == WEIGHTS else DERIVED


def within_range(call: Call, dtype: torch.dtype | None) -> Call:
    """Clamp a fill value such as fp32's lowest to `dtype`, in which it would overflow."""
    if call.name not in calls.FILLS or dtype not in dtypes.HALVES:
        return call
    limit = torch.finfo(dtype).max

    def clamped(value: object) -> Any:
        if isinstance(value, float) and limit < abs(value) < float("inf"):
            return limit if value > 0 else -limit
        return value

    return calls.with_operands(call, clamped)


class Region:
    """Applies the rule to calls. A subclass says what a value is and how to convert one."""

    def tensor(self, value: object) -> Tensor | None:
        raise NotImplementedError

    def tag(self, value: object) -> Tag | None:
        raise NotImplementedError

    def mark(self, value: object, tag: Tag | None) -> None:
        """Tag a floating value, or each one in a tuple."""
        raise NotImplementedError

    def convert(self, value: Any, dtype: torch.dtype, firmly: bool) -> Any:
        """Cast; if `firmly`, so that no compiler can skip the rounding."""
        raise NotImplementedError

    def moves(self, value: object, device: torch.device) -> bool:
        """Whether `value` is elsewhere than on `device`."""
        tensor: Any = self.tensor(value)
        same = device.type == tensor.device.type and device.index in (None, tensor.device.index)
        return not same and not tensor.is_meta  # a recorded run's fake tensors have no device

    def distinct(self, value: Any, device: torch.device | None) -> Any:
        """Stand in for a cast that has been removed, whose result was a tensor of its own."""
        raise NotImplementedError

    def unrounded_bias(self, value: object) -> Any:
        """If `value` is a selection bias, return it without the model's casts; else None."""
        raise NotImplementedError

    def dtype(self, value: object) -> torch.dtype | None:
        tensor = self.tensor(value)
        return tensor.dtype if tensor is not None and tensor.is_floating_point() else None

    def finished(self, value: object) -> Any:
        """Give logits the rest of the policy's chain."""
        tag = self.tag(value)
        if tag is not None and tag.phase == LOGITS:
            for dtype in tag.recipe.chain[1:]:
                value = self._as(value, dtype)
        return value

    def restored(self, value: object) -> Any:
        """Give a value the dtype that it had in the unmodified model."""
        tag = self.tag(value)
        if tag is None or self.dtype(value) in (None, tag.original):
            return value
        return self.convert(self.finished(value), tag.original, False)

    def released(self, value: object) -> Any:
        """Prepare a value for code that the rule does not see."""
        tag = self.tag(value)
        if tag is not None and tag.phase == WEIGHTS:
            return self.restored(value)
        return self.finished(value) if tag is not None and len(tag.recipe.chain) > 1 else value

    def step(self, call: Call, run: Callable[[Call], Any]) -> Any:
        """Carry out `call`, which has a tagged operand, through `run`."""
        if call.name in calls.CASTS:
            return self._cast(call, run)
        floats, tags, own, others = [], [], [], []
        for value in calls.operands(call):
            tensor = self.tensor(value)
            if tensor is not None and tensor.is_floating_point():
                floats.append(value)
                tag = self.tag(value)
                if tag is None:
                    others.append(tensor)
                else:
                    own.append(tensor)
                    tags.append(tag)
        recipe, phase = tags[0].recipe, leading_phase(own, [tag.phase for tag in tags])
        picks = calls.picks_columns(call, self.tensor)
        result = outcome(recipe.role, call, phase, own, others, picks)
        target = call.args[0] if call.in_place or call.name in calls.SCATTERS else None
        if call.name in calls.SCATTERS and result != BACK:
            return self._scatter(call, run, Tag(recipe, phase, tags[-1].original))
        if target is not None and self.tag(target) is None and phase != DERIVED:
            result = BACK if recipe.role == "router" else FREE
        if result >= DERIVED:
            leave = self.restored if result == BACK else self.finished
            left = calls.with_operands(call, lambda v: v if v is target else leave(v))
            value = run(self._matched(left) if result == DERIVED and others else left)
            original = self._original(call, floats, own[0])
            if result == DERIVED and target is None and self.dtype(value) != original:
                self.mark(value, Tag(recipe, DERIVED, original))
            return value
        if result == LOGITS and others and any(self.unrounded_bias(v) is not None for v in floats):
            result = SCORES
        original = tags[0].original if call.in_place else self._original(call, floats, own[0])
        return self._inside(call, run, Tag(recipe, result, original))

    def _as(self, value: object, dtype: torch.dtype) -> Any:
        held = self.dtype(value)
        if held is None or held == dtype:
            return value
        return self.convert(value, dtype, not dtypes.holds(dtype, held))

    def _matched(self, call: Call) -> Call:
        """Widen what meets a site's values in a call that may insist on one dtype, as losses do."""
        if call.name in calls.STEPS or call.in_place:
            return call
        held = [dtype for dtype in [self.dtype(v) for v in calls.operands(call)] if dtype]
        widest = held[0]
        for dtype in held:
            widest = torch.promote_types(widest, dtype)
        return calls.with_operands(call, lambda v: self._as(v, widest))

    def _original(self, call: Call, floats: list[Any], lead: Tensor) -> torch.dtype:
        """The dtype that the unmodified model gives this call's result."""
        for value in calls.operands(call):
            if isinstance(value, torch.dtype):
                return value
        if call.name in _FP32_UNDER_CUDA_AUTOCAST and lead.is_cuda and torch.is_autocast_enabled():
            return torch.float32
        result: Any = None
        for value in floats:
            tag, tensor = self.tag(value), self.tensor(value)
            if tensor is not None and (tag is not None or tensor.dim() > 0):
                dtype = tensor.dtype if tag is None else tag.original
                result = dtype if result is None else torch.promote_types(result, dtype)
        return result

    def _inside(self, call: Call, run: Callable[[Call], Any], tag: Tag) -> Any:
        recipe = tag.recipe
        dtype = recipe.chain[0 if tag.phase == LOGITS else -1]

        def operand(value: object) -> Any:
            if isinstance(value, torch.dtype):
                return dtype if recipe.replaces_casts and value in dtypes.FLOATS else value
            if self.tensor(value) is None:
                return value
            if recipe.bias_dtype is not None and (bias := self.unrounded_bias(value)) is not None:
                return self._as(bias, recipe.bias_dtype)
            written = call.in_place and value is call.args[0]
            return value if written or tag.phase == LOGITS else self.finished(value)

        call = calls.with_operands(call, operand)
        if call.name in ("layer_norm", "rms_norm"):
            call = self._matched(call)
        value = run(within_range(call, dtype))
        held = self.dtype(value)
        computed = call.name not in calls.VIEWS and call.name not in calls.LIKES
        if recipe.replaces_casts and computed and held is not None:
            if tag.phase == LOGITS and held != dtype:
                value = self._as(value, dtype)
            elif held in dtypes.HALVES and not call.in_place:
                value = self.convert(value, dtype, True)
        self.mark(value, tag)
        return value

    def _cast(self, call: Call, run: Callable[[Call], Any]) -> Any:
        source = call.args[0]
        tag = self.tag(source)
        wanted, device = calls.cast_target(call, self.tensor)
        others = [self.tag(value) for value in calls.operands(call)[1:]]
        like = [other.original for other in others if other is not None]
        wanted = like[0] if like else wanted
        # A cast to fp64 or to no float at all is a reader's, not a rounding of the region's.
        ours = tag is not None and tag.phase != DERIVED and wanted in dtypes.FLOATS[1:]
        if tag is None or wanted is None or not ours or not tag.recipe.replaces_casts:

            def operand(each: object) -> object:
                return self.finished(each) if each is source else self.restored(each)

            value = run(calls.with_operands(call, operand))
            if tag is not None and wanted is not None and ours:
                self.mark(value, Tag(tag.recipe, tag.phase, wanted))
            return value
        value = self._as(source, tag.recipe.chain[0 if tag.phase == LOGITS else -1])
        moves = device is not None and self.moves(source, device)
        if moves or (value is source and (wanted != tag.original or calls.copies(call))):
            value = self.distinct(value, device if moves else None)
        self.mark(value, Tag(tag.recipe, tag.phase, wanted))
        return value

    def _scatter(self, call: Call, run: Callable[[Call], Any], tag: Tag) -> Any:
        """What is written takes the dtype of what it is written into."""
        target = call.args[0]
        dtype, own = self.dtype(target), self.tag(target)
        if dtype is None:
            return run(call)

        def operand(value: object) -> Any:
            if value is target or self.dtype(value) in (None, dtype):
                return value
            return self.convert(self.finished(value), dtype, False)

        value = run(within_range(calls.with_operands(call, operand), dtype))
        if own is not None or (tag.recipe.role == "router" and tag.phase != DERIVED):
            original = tag.original if own is None else own.original
            phase = max(tag.phase, SCORES) if own is None else tag.phase
            self.mark(target if call.name == "setitem" else value, Tag(tag.recipe, phase, original))
        return value

"""The rule of `region` over real tensors: a torch function mode that lasts for one `forward`.

Dynamo traces all of this, which is how a bound policy reaches any backend.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxprecision import torch_private
from fxprecision.binding import shortcuts
from fxprecision.ir import dtypes
from fxprecision.ops import sharded
from fxprecision.ops.cast import cast
from fxprecision.policy.model import Policy, Rule
from fxprecision.semantics import calls, contracts, region
from fxprecision.semantics.calls import Call, Gemm
from fxprecision.semantics.contracts import Terms
from fxprecision.semantics.region import Recipe, Region, Tag


class BoundSite:
    """One site of a bound model. Tensors are looked up at each call, never kept."""

    def __init__(
        self, name: str, policy: Policy, rule: Rule | None, home: tuple[nn.Module, str]
    ) -> None:
        self.name, self.policy, self.rule, self.home = name, policy, rule, home
        self.bias_home: tuple[nn.Module, str] | None = None
        self.recipes: dict[str, Recipe] = {}  # empty for a site that is left as it is
        self.widens_weight = False  # whether the model upcasts the weight for this GEMM
        self.weights_follow_logits = False  # whether mixing weights had the GEMM's dtype
        self.unpacks = False  # whether the region iterates over a tensor

    def weight(self) -> Tensor:
        return getattr(self.home[0], self.home[1])


def recipe_key(weight: torch.dtype, result: torch.dtype) -> str:
    return dtypes.name(weight) + dtypes.name(result)


def tensor_of(value: Any) -> Tensor | None:
    return value if isinstance(value, Tensor) else None


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = x.device.type
    on = kind != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if on else None


class _Origin(NamedTuple):
    """`value` is `source` under casts that can be set aside."""

    value: Tensor
    source: Tensor
    kind: str  # "weight", "bias" or "input"
    site: BoundSite | None = None
    hollow: bool = False  # `value` has the upcast weight's shape and dtype, but was never computed


class Scope(TorchFunctionMode, Region):
    """The rule of `region`, over real tensors, for the length of one `forward`."""

    def __init__(self, sites: list[BoundSite], terms: dict[str, Terms]) -> None:
        super().__init__()
        self.sites, self.terms = sites, terms
        self.unpacks = any(site.unpacks for site in sites)
        # Lists searched by identity, which Dynamo can follow across a graph break.
        self.tags: list[tuple[Tensor, Tag]] = []
        self.origins: list[_Origin] = []
        self.narrowest: list[tuple[Recipe, torch.dtype]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return self._decide(func, args, kwargs, None)
        if func is F.linear and not kwargs and self._opens_plainly(*args):
            return self._open(self.sites[0], args[0].dtype, *args)
        key = self._describe(func, args, kwargs)
        if key is None or (shortcut := shortcuts.known.get(key)) is None:
            return self._decide(func, args, kwargs, key)
        result = shortcuts.take(shortcut, func, args, kwargs)
        self.mark(result, shortcut.tag)
        return result

    def _decide(self, func: Any, args: Any, kwargs: Any, key: tuple[Any, ...] | None) -> Any:
        call = calls.parse(func, args, kwargs)
        if call.name in calls.QUERIES:
            return func(*args, **kwargs)
        ran: list[tuple[Call, Any]] = []

        def run(each: Call) -> Any:
            if each.name in self.terms:
                terms = self.terms[each.name]
                for name, value, _, wanted in contracts.mismatches(terms, each, tensor_of):
                    each = contracts.replaced(terms, each, name, self.convert(value, wanted, True))
            ran.append((each, func(*each.args, **each.kwargs)))
            return ran[-1][1]

        gemm = calls.gemm(call, tensor_of)
        if gemm is not None:
            weight = self._origin(gemm.weight)
            if weight is not None and weight.kind == "weight" and weight.site is not None:
                return self._multiply(call, gemm, weight.source, weight.site)
        if all(self.tag(value) is None for value in calls.operands(call)):
            return self._follow(call, run)
        result = self.step(calls.with_operands(call, self._filled), run)
        if key is not None and "::" not in call.name:
            first = result[0] if isinstance(result, tuple) and result else result
            shortcuts.learn(key, call, ran, result, self.tag(first))
        return result

    def _opens_plainly(self, x: Any, weight: Any, bias: Any = None) -> bool:
        """Whether this is the first site's GEMM, on operands that need nothing set aside."""
        if self.tags or self.origins or not self.sites or torch_private.any_autocast():
            return False
        return weight is self.sites[0].weight() and bool(self.sites[0].recipes)

    def _describe(self, func: Any, args: Any, kwargs: Any) -> tuple[Any, ...] | None:
        """Return the key of a call on the region's values that involves no weight or bias."""
        if not self.tags or not args or self.tag(args[0]) is None:
            return None
        for value in (*args[1:], *kwargs.values()):
            if isinstance(value, Tensor) and self._origin(value) is not None:
                return None
        parts = shortcuts.describe(func, args, kwargs, self.tag)
        return None if parts is None else (*parts, *self.narrowest)

    def release(self, value: Any) -> Any:
        """Prepare what leaves the scope. A container that needs no change is not rebuilt."""
        if isinstance(value, Tensor):
            return self.released(self._filled(value))
        if isinstance(value, dict):
            for key in list(value.keys()):
                item = self.release(value[key])
                if item is not value[key]:
                    value[key] = item
        elif isinstance(value, (tuple, list)):
            items = [self.release(item) for item in value]
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return type(value)(*items) if hasattr(value, "_make") else type(value)(items)
        elif hasattr(value, "__dataclass_fields__"):
            for name in value.__dataclass_fields__:
                item = self.release(getattr(value, name))
                if item is not getattr(value, name):
                    object.__setattr__(value, name, item)
        return value

    def _multiply(self, call: Call, gemm: Gemm, weight: Tensor, site: BoundSite) -> Tensor:
        given = [v for v in calls.operands(call) if isinstance(v, torch.dtype)]
        original = given[0] if given else autocast_dtype(gemm.x) or gemm.x.dtype
        x = self._origin(gemm.x)
        weight = weight.t() if gemm.transposed else weight
        source = self.restored(gemm.x) if x is None else x.source
        return self._open(site, original, source, weight, gemm.bias)

    def _open(
        self, site: BoundSite, original: torch.dtype, x: Tensor, weight: Tensor, bias: Any = None
    ) -> Tensor:
        recipe = site.recipes[recipe_key(weight.dtype, original)]
        logits = sharded.linear(x, weight, bias, recipe.spec)
        self.tags = [(logits, Tag(recipe, region.LOGITS, original)), *self.tags]
        if site.weights_follow_logits and original in dtypes.HALVES:
            self.narrowest.append((recipe, original))
        return logits

    def _origin(self, value: Any) -> _Origin | None:
        if not isinstance(value, Tensor):
            return None
        for origin in self.origins:
            if origin.value is value:
                return origin
        for site in self.sites:
            if site.recipes and value is site.weight():
                return _Origin(value, value, "weight", site)
            if site.bias_home is not None and value is getattr(*site.bias_home):
                return _Origin(value, value, "bias", site)
        return None

    def _filled(self, value: Any) -> Any:
        for origin in self.origins:
            if origin.value is value and origin.hollow:
                return origin.source.to(value.dtype)
        return value

    def _follow(self, call: Call, run: Any) -> Any:
        """Run a call outside any region, and keep track of what becomes of a site's operands."""
        first = call.args[0] if call.args else None
        origin = self._origin(first)
        if call.in_place:
            self.origins = [o for o in self.origins if o.kind != "input"]
        if call.name in calls.CASTS and isinstance(first, Tensor):
            return self._follow_cast(call, run, origin or _Origin(first, first, "input"))
        if origin is not None and call.name in _PLAIN_VIEWS and origin.source is not first:
            reshaped = call.name == "view"  # the source may have other strides
            rest = Call(call.name, (origin.source, *call.args[1:]), call.kwargs)
            source = origin.source.reshape(*call.args[1:]) if reshaped else run(rest)
            value = _hollow(source, origin.value.dtype) if origin.hollow else run(call)
            return self._note(_Origin(value, source, origin.kind, origin.site, origin.hollow))
        value = run(calls.with_operands(call, self._filled))
        for each in [self._origin(operand) for operand in calls.operands(call)]:
            if each is not None and each.kind != "input" and isinstance(value, Tensor):
                same = each.kind == "weight" and value.shape == each.value.shape
                if call.name in _PLAIN_VIEWS or (same and call.name not in calls.GEMMS):
                    return self._note(_Origin(value, value, each.kind, each.site))
        return value

    def _follow_cast(self, call: Call, run: Any, origin: _Origin) -> Tensor:
        dtype, device = calls.cast_target(call, tensor_of)
        source, site = origin.source, origin.site
        stays = device is None or device == source.device
        exact = stays and dtype is not None and dtypes.holds(dtype, source.dtype)
        if origin.kind == "weight" and exact and site is not None and site.widens_weight:
            if dtype is not None and dtype != source.dtype and not sharded.is_sharded(source):
                return self._note(_Origin(_hollow(source, dtype), source, "weight", site, True))
        value = run(calls.with_operands(call, self._filled))
        if value is origin.value or (origin.kind == "input" and not exact):
            return value
        kept = source if exact or (origin.kind == "bias" and stays) else value
        return self._note(_Origin(value, kept, origin.kind, site))

    def _note(self, origin: _Origin) -> Tensor:
        self.origins.append(origin)
        return origin.value

    def tensor(self, value: Any) -> Tensor | None:
        return tensor_of(value)

    def tag(self, value: Any) -> Tag | None:
        if isinstance(value, Tensor):
            for tensor, tag in self.tags:
                if tensor is value:
                    return tag
            # Dynamo unpacks `a, b = tensor` without telling the mode; the parts are views.
            if self.unpacks and torch.compiler.is_compiling() and value._base is not None:
                for tensor, tag in self.tags:
                    if tensor is value._base:
                        return tag
        return None

    def mark(self, value: Any, tag: Tag | None) -> None:
        if tag is None:
            return
        # Here `weights.to(logits.dtype)` reads the policy's dtype; the model meant its own.
        for recipe, dtype in self.narrowest if tag.phase == region.WEIGHTS else ():
            if recipe.spec == tag.recipe.spec:
                tag = Tag(tag.recipe, tag.phase, dtype)
        for item in value if isinstance(value, (tuple, list)) else (value,):
            if isinstance(item, Tensor) and item.dtype.is_floating_point:
                self.tags = [(item, tag), *self.tags]  # the newest is found first

    def convert(self, value: Any, dtype: torch.dtype, firmly: bool) -> Tensor:
        compiled = torch.compiler.is_compiling() and not sharded.is_sharded(value)
        return cast(value, dtype) if firmly and compiled else value.to(dtype)

    def distinct(self, value: Any, device: Any) -> Tensor:
        return value.clone() if device is None or device == value.device else value.to(device)

    def unrounded_bias(self, value: Any) -> Tensor | None:
        origin = self._origin(value) if self.tag(value) is None else None
        return origin.source if origin is not None and origin.kind == "bias" else None


_PLAIN_VIEWS = (
    calls.RESHAPES | calls.TRANSPOSES | calls.COPIES | {"getitem", "move", "data", "detach"}
)


def _hollow(like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full((), float("nan"), dtype=dtype, device=like.device).expand(like.shape)


# After a graph break these run eagerly. As frames they would be compiled anew for each torch call.
torch_private.inline_only(Scope.__init__, Scope.__torch_function__, Scope.release)

"""TRL's fused head, on our kernels.

TRL takes log-probs from an `autograd.Function` that multiplies slices of the head's weight into a
bf16 buffer, which no binding can widen. This module replaces that function. It serves the heads of
bound trainers, and hands every other call to TRL's own.
"""

import inspect
import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fxprecision.binding.runtime import mode, operands
from fxprecision.binding.runtime.operands import Origin
from fxprecision.binding.runtime.scope import Scope
from fxprecision.binding.runtime.sites import BoundSite, recipe_key
from fxprecision.errors import PolicyError
from fxprecision.ir.spec import decode
from fxprecision.ir.steps import Step, Steps, softcap_steps
from fxprecision.ir.steps import run as run_steps
from fxprecision.kernels import reference, softmax_stats, whole_rows
from fxprecision.ops import label_ops, sharded
from fxprecision.ops.rules import entry
from fxprecision.ops.token_stats import checked_labels
from fxprecision.semantics.calls import autocast_dtype
from fxprecision.semantics.region import Recipe

_FUNCTION = "_ChunkedLogProbFunction"
_EXTRAS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_LOGITS_AT_ONCE = 1 << 24


class _Head(NamedTuple):
    """The function's arguments, under TRL's names and in its order."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    targets: Tensor
    temperature: float
    chunk_size: int
    final_logit_softcapping: float | None
    logit_scale: float
    outputs: tuple[str, ...]
    support_ids: Tensor | None
    score_ids: Tensor | None


def _utils() -> ModuleType:
    import trl.trainer.utils

    return trl.trainer.utils


def _names_the_function(function: object) -> bool:
    code = getattr(function, "__code__", None)
    inner = [c for c in code.co_consts if inspect.iscode(c)] if code else []
    return any(_FUNCTION in each.co_names for each in (*inner, *filter(None, [code])))


def check_hook() -> None:
    """Raise unless this TRL computes its log-probs where, and as, we expect."""
    import trl

    utils, problem = _utils(), None
    function = getattr(utils, _FUNCTION, None)
    function = getattr(function, "original", function)
    if function is None or not _names_the_function(getattr(utils, "add_fused_lm_head", None)):
        problem = f"trl.trainer.utils.add_fused_lm_head no longer calls {_FUNCTION}"
    elif (found := tuple(inspect.signature(function.forward).parameters)[1:]) != _Head._fields:
        problem = f"{_FUNCTION} now takes {', '.join(found)}"
    elif set(getattr(inspect.getmodule(function), "OPTIONAL_OUTPUTS", ())) != set(_EXTRAS):
        problem = f"{_FUNCTION} has other outputs than {', '.join(_EXTRAS)}"
    if problem:
        raise PolicyError(
            f"cannot bind a trainer of TRL {trl.__version__}: {problem}. Its head would stay in "
            "bf16; TRL 1.20 is the release that is tested"
        )


def is_used_by(model: nn.Module) -> bool:
    for module in model.modules():
        forward = vars(module).get("forward")
        while forward is not None:
            if _names_the_function(forward):
                return True
            forward = getattr(forward, "__wrapped__", None)
    return False


def install() -> None:
    utils = _utils()
    if not isinstance(getattr(utils, _FUNCTION), _Replacement):
        setattr(utils, _FUNCTION, _Replacement(getattr(utils, _FUNCTION)))


class _Replacement:
    def __init__(self, original: type[torch.autograd.Function]) -> None:
        self.original = original

    @torch.compiler.disable  # it reads specs, and how many tokens tie
    def apply(self, *arguments: Any) -> tuple[Tensor | None, ...]:
        head, running = _Head(*arguments), mode.current_scope()
        origin = None if running is None else _origin(head, running)
        if running is None or origin is None or not (origin.site and origin.site.serves_a_trainer):
            return self.original.apply(*arguments)
        if reason := operands.unsupported_reason(head.hidden, origin.source, head.bias):
            origin.site.warn(reason)
            return self.original.apply(*arguments)
        result = autocast_dtype(head.hidden) or head.hidden.dtype
        recipe = origin.site.recipes[recipe_key(origin.source.dtype, result)]
        given = (head._replace(weight=origin.source), recipe, _steps(head, recipe, origin.site))
        return mode.with_scope(None, _scored, given, {})


def _origin(head: _Head, running: Scope) -> Origin | None:
    """Find the site of the weight, also where TRL has gathered it from an FSDP unit of its own."""
    if (origin := running.operands.origin(head.weight)) is not None:
        return origin
    for place in running.places:
        own = place.weight()
        if place.site.rule and place.site.rule.role == "lm_head" and sharded.is_sharded(own):
            if own is not None and own.shape == head.weight.shape:
                # The shards are the master copy. FSDP hands the sampler the model's dtype.
                dtype = min(own.dtype, head.hidden.dtype, key=lambda each: each.itemsize)
                return Origin("weight", head.weight.to(dtype), place.site)
    return None


def _steps(head: _Head, recipe: Recipe, site: BoundSite) -> Steps:
    """Return the scale and softcap of the logits.

    TRL multiplies by 1 / s where a model divides by s. For the sampler's bits, the model's own
    steps take the place of TRL's.
    """
    cap, scale = head.final_logit_softcapping, head.logit_scale
    theirs = (*[Step("mul", scale)] * (scale != 1), *(softcap_steps(cap) if cap else ()))
    if not decode(recipe.spec).whole_rows or site.facts.head_steps == theirs:
        return theirs
    sample = torch.tensor([-40.0, 0.5, 7.0], dtype=torch.float64, device="cpu")
    if torch.allclose(run_steps(site.facts.head_steps, sample), run_steps(theirs, sample)):
        return site.facts.head_steps
    site.warn("TRL scales or caps its logits otherwise than the model's own forward does")
    return theirs


def _scored(head: _Head, recipe: Recipe, steps: Steps) -> tuple[Tensor | None, ...]:
    """Return the log-probs, the four extras and the scores, with None for what is not asked."""
    plain = head.support_ids is None and head.score_ids is None
    plain = plain and label_ops.unsupported_reason(recipe.chain) is None
    nonlinear = {"log_sum_sq_probs", "mean_logits" * bool(head.final_logit_softcapping)}
    with torch.autocast(head.hidden.device.type, enabled=False):
        fusable = plain and not nonlinear.intersection(head.outputs)
        found = (_fused if fusable else _by_chunks)(head, recipe, steps)
    extras = (found[name] if name in head.outputs else None for name in _EXTRAS)
    return found["log_probs"], *extras, found.get("scores")


def _fused(head: _Head, recipe: Recipe, steps: Steps) -> dict[str, Tensor]:
    (x, weight, bias), scale, spec = head[:3], head.logit_scale, decode(recipe.spec)
    every = (*spec.steps, *steps, *[Step("div", head.temperature)] * (head.temperature != 1))
    text = spec.replace(steps=every, entropy="entropy" in head.outputs).encode()
    labels = entry(checked_labels)(head.targets, len(weight), None)
    stats = sharded.stats(x, weight, bias, labels, text)
    found = {"log_probs": softmax_stats.log_prob(stats), "entropy": softmax_stats.entropy(stats)}
    with torch.no_grad():
        if "mean_logits" in head.outputs:
            rounded = _rounded(weight, spec.w_roundings(weight.dtype))
            mean = sum(block.sum(0, dtype=torch.float32) for block in rounded) / len(weight)
            sums = (next(_rounded(x, spec.x_roundings(x.dtype), len(x) or 1)) * mean).sum(-1)
            sums = sums if bias is None else sums + bias.float().mean()
            found["mean_logits"] = sums * scale / head.temperature
        if "is_top1" in head.outputs:
            best = stats[2] >= stats[0]
            # The lowest id wins a tie, and only a row whose sum reaches 2 can have one.
            doubtful = (best & (stats[1] >= math.log(2) - 1e-6)).nonzero()[:, 0]
            if len(doubtful):
                some = head._replace(hidden=x[doubtful], targets=labels[doubtful])
                best[doubtful] = _by_chunks(some, recipe, steps)["is_top1"]
            found["is_top1"] = best
    return found


def _rounded(matrix: Tensor, chain: list[torch.dtype], rows: int = 4096) -> Iterator[Tensor]:
    return (reference.rounded(block, chain) for block in matrix.split(rows))


def _by_chunks(head: _Head, recipe: Recipe, steps: Steps) -> dict[str, Tensor]:
    """Compute any of TRL's outputs from the logits of a few tokens at a time.

    Each chunk is checkpointed, so no logits are kept for the backward pass.
    """
    height, parts = max(1, _LOGITS_AT_ONCE // len(head.weight)), []
    for start in range(0, max(1, len(head.hidden)), height):
        rows = slice(start, start + height)
        ids = [None if t is None else t[rows] for t in (head.targets, *head[-2:])]
        operands = (head.hidden[rows], head.weight, head.bias, *ids)
        parts.append(checkpoint(_of_logits, head, recipe, steps, *operands, use_reentrant=False))
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _of_logits(head: _Head, recipe: Recipe, steps: Steps, *chunk: Tensor) -> dict[str, Tensor]:
    x, weight, bias, targets, support, scored = chunk
    logits = run_steps(steps, sharded.linear(x, weight, bias, recipe.spec))
    logits = reference.rounded(logits, list(recipe.chain[1:])).float() / head.temperature
    whole = allowed = whole_rows.log_softmax(logits)
    if support is not None:
        listed = (support >= 0).float()
        counts = torch.zeros_like(logits).scatter_add(1, support.clamp(min=0), listed)
        allowed = whole_rows.log_softmax(logits.masked_fill(counts == 0, -math.inf))  # as vLLM
    found = {"log_probs": allowed.gather(1, targets[:, None])[:, 0]}
    if scored is not None:
        found["scores"] = allowed.gather(1, scored.clamp(min=0)).masked_fill(scored < 0, 0.0)
    if "entropy" in head.outputs:
        found["entropy"] = -(whole.exp() * whole.clamp(min=-1e4)).sum(-1)
    found["log_sum_sq_probs"] = (2 * whole.detach()).logsumexp(-1)
    found["mean_logits"], found["is_top1"] = logits.detach().mean(-1), logits.argmax(-1) == targets
    return found

"""Giving a Hugging Face decoder the positions and masks under which a row is as if alone.

Left to itself it counts padding as positions and as part of a sliding window, and it lets packed
sequences see each other as soon as there is a cache or a mask. Dynamo traces `Positions`.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fxprecision import serialization
from fxprecision._torch import dynamo_hints
from fxprecision.aliases import Args, Cache, Kwargs, PreTrainedConfig, PreTrainedModel
from fxprecision.body import findings, token_marks
from fxprecision.body.findings import can_read
from fxprecision.kernels.body.reference import MASKED
from fxprecision.semantics.calls import words
from fxprecision.semantics.orders import CACHES

if TYPE_CHECKING:
    from fxprecision.binding.runtime.body_parts import BodyState

KINDS = _FULL, _SLIDING, _CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
# A hybrid layer attends too. These others do not, and the first two take marks for their mask.
_ATTENDS_AS = {"hybrid": _FULL, "hybrid_sliding": _SLIDING}
RECURRENT = ("linear_attention", "conv")
_WITHOUT_KEYS = (*RECURRENT, "mlp", "moe")
_UNCOUNTED = 1 << 30  # so much padding that a cache keeps all of its keys
_PLAIN = words("input_ids inputs_embeds attention_mask position_ids labels cache_position")
_PLAIN |= words("cu_seq_lens_q cu_seq_lens_k")


@serialization.stored
class Positions(NamedTuple):
    """Completes the arguments of one module.

    Attributes:
        parameters: Those of its `forward`.
        wraps: Whether it is a wrapper around the decoder, as for images.
    """

    parameters: tuple[str, ...]
    wraps: bool = False

    def completed(
        self, module: PreTrainedModel, args: Args, kwargs: Kwargs, trial: "BodyState"
    ) -> tuple[Args, Kwargs]:
        """Return `args` and `kwargs`. `trial` holds what `apply` found of the model."""
        given = {**dict(zip(self.parameters, args, strict=False)), **kwargs}
        mask, positions = given.get("attention_mask"), given.get("position_ids")
        tokens, cache = _tokens_and_cache(given)
        if tokens is None or (cache is not None and not hasattr(cache, "get_seq_length")):
            return args, kwargs
        past, new, changes = 0 if cache is None else cache.get_seq_length(), tokens.shape[1], {}
        config = module.config.get_text_config()
        spans = spans_of(config)
        if trial.files and new > 1 and isinstance(past, Tensor) and can_read(past):
            past = int(past)  # a recurrent layer counts its tokens in a tensor
        if positions is None and (counted := _counted(mask, past, new, spans)) is not None:
            changes["position_ids"] = counted.to(tokens.device)
        elif positions is None and mask is None and trial.files and cache is not None:
            # Some hybrids leave it to `generate` to count the tokens in their cache.
            changes["position_ids"] = torch.arange(new, device=tokens.device)[None] + past
        fresh = isinstance(past, int) and past == 0
        able = (
            trial.takes_masks
            and config._attn_implementation in ("sdpa", "eager")
            and _is_dynamic(cache)
        )
        if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
            if fresh and can_read(tokens) and not _is_dynamic(cache):  # else the masks are ours
                _warn_of_holes(_diagonal(mask, new), spans)
        else:
            starts = _starts(positions, mask, tokens) if fresh and new > 1 else None
            if fresh and starts is None and mask is None:
                starts = token_marks.starts_at(given.get("cu_seq_lens_q"), tokens)
            holes = _holes(mask, spans, new > 1 or _was_widened(cache, spans))
            # A wrapper makes masks of its own for images.
            others = [v for k, v in given.items() if k not in _PLAIN and isinstance(v, Tensor)]
            able = able and not (self.wraps and others)
            able = able and (mask is None or mask.shape[1] == past + new)
            # Some models leave the window to their cache, so that only decoding slides.
            slides = able and new > 1 and any([0 < n < past + new for n in spans.values()])  # noqa: C419
            if able and (starts is not None or holes or slides):
                in_spans = trial.takes_spans and positions is not None and mask is None
                changes |= self._masked(module, given, starts, holes, in_spans, bool(trial.files))
            if starts is not None and can_read(tokens):
                _warn_of_packing(able, trial.mixes_packed, given, cache)
            if trial.counts_holes and can_read(tokens) and _has_holes(mask):
                why = f"the model counts it, at {trial.counts_holes}; pad on the left alone"
                findings.report("padding between turns", why)
            elif holes and not able and can_read(tokens):
                _warn_of_holes(mask, spans)
        named = self.parameters[: len(args)]
        given_by_place = [changes.pop(name, args[i]) for i, name in enumerate(named)]
        args = (*given_by_place, *args[len(named) :])
        return args, {**kwargs, **changes}

    def _masked(
        self,
        module: PreTrainedModel,
        given: Kwargs,
        starts: Tensor | None,
        holes: int,
        in_spans: bool,
        recurs: bool,
    ) -> Kwargs:
        """Return the masks of all kinds of layer, and a cache that keeps enough keys for them."""
        config, mask, changes = module.config.get_text_config(), given.get("attention_mask"), {}
        tokens, cache = _tokens_and_cache(given)
        spans, (rows, new) = spans_of(config), tokens.shape[:2]
        keys = new if cache is None else new + cache.get_seq_length()
        real = torch.ones((rows, keys), device=tokens.device) if mask is None else mask
        real = real.to(tokens.device) != 0
        wanted = config.use_cache if given.get("use_cache") is None else given["use_cache"]
        if holes and cache is None and wanted and not module.training:
            from transformers import DynamicCache

            name = next(name for name in CACHES if name in self.parameters)
            changes[name] = cache = DynamicCache(config=config)
        kept = keys
        for layer in () if cache is None else cache.layers:
            slides = getattr(layer, "is_sliding", False)
            if slides and holes:
                layer.sliding_window = max(layer.sliding_window, max(spans.values()) + holes)
            if slides and layer.get_seq_length():  # to draft, it holds more than it shows
                kept = new + min(layer.keys.shape[-2], layer.sliding_window - 1)
        masks = {}
        for kind, span in spans.items():
            if in_spans and starts is not None and config._attn_implementation == "sdpa":
                masks[kind] = _key_spans(starts.expand(rows, new), kind, span)
                continue
            seen = _visible(real, starts, new, kind, span)[:, None, :, -kept if span else 0 :]
            if config._attn_implementation == "eager":
                dtype = module.dtype
                seen = (~seen).to(dtype).masked_fill(~seen, torch.finfo(dtype).min)
            masks[kind] = seen
        single = not hasattr(config, "layer_types")
        if recurs:
            masks |= dict.fromkeys(RECURRENT, token_marks.of(real[:, -new:], starts))
        return {**changes, "attention_mask": next(iter(masks.values())) if single else masks}


def _tokens_and_cache(given: Kwargs) -> tuple[Any, Cache | None]:
    ids, caches = given.get("input_ids"), [given[n] for n in CACHES if given.get(n) is not None]
    return given.get("inputs_embeds") if ids is None else ids, caches[0] if caches else None


def spans_of(config: PreTrainedConfig) -> dict[str, int]:
    """Return each kind of layer with the size of its window or chunk, or with 0."""
    sizes = {
        _SLIDING: getattr(config, "sliding_window", None) or 0,
        _CHUNKED: getattr(config, "attention_chunk_size", None) or 0,
    }
    own = _SLIDING if sizes[_SLIDING] else _CHUNKED if sizes[_CHUNKED] else _FULL
    kinds = [k for k in getattr(config, "layer_types", None) or () if k not in _WITHOUT_KEYS]
    kinds = [_ATTENDS_AS.get(kind, kind) for kind in kinds] or [own]
    return {kind: sizes.get(kind, 0) for kind in kinds}


def _is_dynamic(cache: Cache | None) -> bool:
    layers = [] if cache is None else getattr(cache, "layers", [None])
    names = [type(layer).__name__ for layer in layers]
    return all([n.startswith(("Dynamic", "LinearAttention")) and "Static" not in n for n in names])  # noqa: C419


def _counted(mask: object, past: int | Tensor, new: int, spans: dict[str, int]) -> Tensor | None:
    """Return the positions [rows, new] that a mask implies, which are those of `generate`."""
    whole = not any(spans.values())
    if isinstance(mask, dict):
        whole = mask.get(_FULL) is not None
        mask = mask[_FULL] if whole else next(iter(mask.values()), None)
    if not isinstance(mask, Tensor) or mask.dim() not in (2, 4):
        return None
    columns = torch.arange(new, device=mask.device) + past
    if mask.dim() == 2:
        counts = (mask != 0).cumsum(-1)[:, columns.clamp(max=mask.shape[1] - 1)]
        return (counts - 1).clamp(min=0)
    seen = mask[:, 0] > MASKED if mask.is_floating_point() else mask[:, 0] != 0
    if seen.shape[1] != new or not (whole or seen.shape[2] == new):
        return None
    earlier = (seen & (torch.arange(seen.shape[2], device=mask.device) < columns[:, None])).sum(-1)
    if whole:
        return earlier
    real = seen.diagonal(0, 1, 2)  # a window hides how many keys came before
    counts = real.cumsum(-1)
    return (counts - (counts * (real & (earlier == 0))).cummax(-1).values).clamp(min=0)


def _starts(positions: object, mask: Tensor | None, tokens: Tensor) -> Tensor | None:
    """Return where [rows, tokens] a packed sequence follows another, or None if none does."""
    if not isinstance(positions, Tensor) or positions.dim() not in (2, 3):
        return None
    positions = positions[0] if positions.dim() == 3 else positions  # of an image's axes, time
    if mask is not None and mask.shape != tokens.shape[:2]:
        return None
    real = torch.ones_like(positions) if mask is None else mask.to(positions.device) != 0
    starts = (positions == 0) & (real != 0) & (real.cumsum(-1) > 1)
    return None if can_read(starts) and not starts.any() else starts.to(tokens.device)


def _holes(mask: Tensor | None, spans: dict[str, int], in_doubt: bool) -> int:
    """Return the most padding after any row's first token, if a window could count it.

    `in_doubt` is False in a decode step that has no sign of any. Compiled code cannot count.
    """
    sizes = [span for span in spans.values() if span]
    if mask is None or not sizes or not (in_doubt or mask.shape[1] >= min(sizes)):
        return 0
    if not can_read(mask):
        return _UNCOUNTED * in_doubt
    return int(((mask == 0) & (mask.cumsum(-1) > 0)).sum(-1).max())


def _was_widened(cache: Cache | None, spans: dict[str, int]) -> bool:
    """Whether an earlier call has had this cache keep more keys, for the padding in its window."""
    windows = [getattr(layer, "sliding_window", 0) for layer in getattr(cache, "layers", ())]
    return any([(window or 0) > max(spans.values()) for window in windows])  # noqa: C419


def _diagonal(mask: object, new: int) -> Tensor | None:
    """Return [rows, new], the real tokens of a prompt, from the 4-D masks of `generate`."""
    if isinstance(mask, dict):
        mask = next((each for each in mask.values() if each is not None), None)
    if not isinstance(mask, Tensor) or mask.dim() != 4 or not mask.shape[2] == new <= mask.shape[3]:
        return None
    own = mask[:, 0].diagonal(0, 1, 2)
    return own > MASKED if own.is_floating_point() else own


def _visible(real: Tensor, starts: Tensor | None, new: int, kind: str, span: int) -> Tensor:
    """Return [rows, new, keys]: which keys the last `new` tokens see. `real` is [rows, keys]."""
    columns, counts = torch.arange(real.shape[1], device=real.device), real.cumsum(-1) - 1
    seen = real[:, None] & (columns <= columns[-new:, None])
    if starts is not None:
        first = (counts * starts).cummax(-1).values
        seen, counts = seen & (first[:, None] == first[:, -new:, None]), counts - first
    if span and kind == _CHUNKED:
        return seen & (counts[:, None] // span == counts[:, -new:, None] // span)
    return seen & (counts[:, None] > counts[:, -new:, None] - span) if span else seen


def _key_spans(starts: Tensor, kind: str, window: int) -> Tensor:
    """Return [rows, 1, tokens, 2]: each token's first key, and the end of its last."""
    columns = torch.arange(starts.shape[1], device=starts.device).expand_as(starts)
    first = (columns * starts).cummax(-1).values
    return (spans_at(columns - first, kind, window) + first[..., None].int())[:, None]


def spans_at(places: Tensor, kind: str, window: int) -> Tensor:
    """Return the same, as [..., 2], for tokens at these places of their own sequences."""
    first = torch.zeros_like(places)
    if window:
        first = places - places % window if kind == _CHUNKED else (places - window + 1).clamp(min=0)
    return torch.stack([first, places + 1], -1).int()


def _warn_of_packing(able: bool, mixes: str | None, given: Kwargs, cache: Cache | None) -> None:
    """Warn of packed rows that no mask of ours keeps apart."""
    bare = given.get("attention_mask") is None and cache is None and given.get("use_cache") is False
    if mixes:
        why = f"the model lets one sequence reach the next, at {mixes}"
        findings.report("packed rows", f"{why}; pad them instead")
    elif not able and not bare:
        findings.report("packed rows", "pass use_cache=False and no attention_mask with them")


def _has_holes(mask: Tensor | None) -> bool:
    """Whether padding lies between two real tokens."""
    if mask is None:
        return False
    return bool(((mask != 0) & (mask.cumsum(-1) > 1) & (mask.roll(1, -1) == 0)).any())


def _warn_of_holes(mask: Tensor | None, spans: dict[str, int]) -> None:
    if any(spans.values()) and _has_holes(mask):
        why = "it counts the padding between two turns; pad on the left alone"
        findings.report("its sliding window", why)


dynamo_hints.inline_only(
    Positions.completed, Positions._masked, spans_of, can_read, _is_dynamic, _counted, _starts,
    _holes, _was_widened, _tokens_and_cache, _visible, _key_spans, spans_at,
)  # fmt: skip

"""Giving a Hugging Face decoder the positions and masks under which a row is as if alone.

Left to itself it counts padding as positions and as part of a sliding window, and it lets packed
sequences see each other as soon as there is a cache or a mask. Dynamo traces `Positions`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxprecision import serialization, torch_private
from fxprecision.body import findings
from fxprecision.kernels.body.reference import MASKED
from fxprecision.semantics.orders import CACHES

KINDS = _FULL, _SLIDING, _CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
_PLAIN = (
    "input_ids",
    "inputs_embeds",
    "attention_mask",
    "position_ids",
    "labels",
    "cache_position",
)


@serialization.stored
class Positions(NamedTuple):
    """Completes the arguments of one module.

    Attributes:
        parameters: Those of its `forward`.
        wraps: Whether it is a wrapper around the decoder, as for images.
    """

    parameters: tuple[str, ...]
    wraps: bool = False

    def completed(self, module: Any, args: Any, kwargs: Any, masks: bool, mixes: str | None) -> Any:
        """Return `args` and `kwargs`. `masks` and `mixes` are what the trial in `apply` found."""
        given = {**dict(zip(self.parameters, args, strict=False)), **kwargs}
        mask, tokens = given.get("attention_mask"), given.get("input_ids")
        tokens = given.get("inputs_embeds") if tokens is None else tokens
        caches = [given[name] for name in CACHES if given.get(name) is not None]
        cache, positions = caches[0] if caches else None, given.get("position_ids")
        if tokens is None or (cache is not None and not hasattr(cache, "get_seq_length")):
            return args, kwargs
        past, new, changes = 0 if cache is None else cache.get_seq_length(), tokens.shape[1], {}
        spans = spans_of(module.config.get_text_config())
        if positions is None and (counted := _counted(mask, past, new, spans)) is not None:
            changes["position_ids"] = counted.to(tokens.device)
        flat = mask is None or (isinstance(mask, Tensor) and mask.dim() == 2)
        plain = module.config.get_text_config()._attn_implementation in ("sdpa", "eager")
        able = masks and plain and _is_dynamic(cache)
        if flat and (able or given.get("cu_seq_lens_q") is None):  # which sdpa would ignore
            fresh = isinstance(past, int) and past == 0
            starts = _starts(positions, mask, tokens) if fresh and new > 1 else None
            holes = _holes(mask, spans, fresh)
            # A wrapper makes masks of its own for images.
            others = [v for k, v in given.items() if k not in _PLAIN and isinstance(v, Tensor)]
            able = able and not (self.wraps and others)
            able = able and (mask is None or mask.shape[1] == past + new)
            # Some models leave the window to their cache, so that only decoding slides.
            slides = able and new > 1 and any([0 < n < past + new for n in spans.values()])  # noqa: C419
            if able and (starts is not None or holes or slides):
                changes |= self._masked(module, given, tokens, cache, starts, holes)
            if _can_read(tokens):
                _tell_of_the_rest(able, mask, starts, holes, mixes, cache, given)
        named = self.parameters[: len(args)]
        given_by_place = [changes.pop(name, args[i]) for i, name in enumerate(named)]
        args = (*given_by_place, *args[len(named) :])
        return args, {**kwargs, **changes}

    def _masked(
        self, module: Any, given: Any, tokens: Tensor, cache: Any, starts: Tensor | None, holes: int
    ) -> dict[str, Any]:
        """Return the masks of all kinds of layer, and a cache that keeps enough keys for them."""
        config, mask, changes = module.config.get_text_config(), given.get("attention_mask"), {}
        spans, (rows, new) = spans_of(config), tokens.shape[:2]
        keys = new if cache is None else new + cache.get_seq_length()
        real = torch.ones((rows, keys), device=tokens.device) if mask is None else mask
        real = real.to(tokens.device) != 0
        wanted = config.use_cache if given.get("use_cache") is None else given["use_cache"]
        if holes and cache is None and wanted and not module.training and _can_read(tokens):
            from transformers import DynamicCache

            name = next(name for name in CACHES if name in self.parameters)
            changes[name] = cache = DynamicCache(config=config)
        kept = keys
        for layer in () if cache is None else cache.layers:
            if layer.is_sliding and holes and _can_read(tokens):
                layer.sliding_window = max(layer.sliding_window, max(spans.values()) + holes)
            if layer.is_sliding and layer.get_seq_length():  # to draft, it holds more than it shows
                kept = new + min(layer.keys.shape[-2], layer.sliding_window - 1)
        masks = {}
        for kind, span in spans.items():
            seen = _visible(real, starts, new, kind, span)[:, None, :, -kept if span else 0 :]
            if config._attn_implementation == "eager":
                dtype = module.dtype
                seen = torch.zeros_like(seen, dtype=dtype).masked_fill(
                    ~seen, torch.finfo(dtype).min
                )
            masks[kind] = seen
        single = not hasattr(config, "layer_types")
        return {**changes, "attention_mask": next(iter(masks.values())) if single else masks}


def spans_of(config: Any) -> dict[str, int]:
    """Return each kind of layer with the size of its window or chunk, or with 0."""
    sizes = {
        _SLIDING: getattr(config, "sliding_window", None) or 0,
        _CHUNKED: getattr(config, "attention_chunk_size", None) or 0,
    }
    own = _SLIDING if sizes[_SLIDING] else _CHUNKED if sizes[_CHUNKED] else _FULL
    return {kind: sizes.get(kind, 0) for kind in getattr(config, "layer_types", None) or [own]}


def _can_read(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _is_dynamic(cache: Any) -> bool:
    layers = [] if cache is None else getattr(cache, "layers", [None])
    return all([type(layer).__name__.startswith("Dynamic") for layer in layers])  # noqa: C419


def _counted(mask: Any, past: Any, new: int, spans: dict[str, int]) -> Tensor | None:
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


def _starts(positions: Any, mask: Tensor | None, tokens: Tensor) -> Tensor | None:
    """Return where [rows, tokens] a packed sequence follows another, or None if none does."""
    if not isinstance(positions, Tensor) or positions.dim() not in (2, 3):
        return None
    positions = positions[0] if positions.dim() == 3 else positions  # of an image's axes, time
    if mask is not None and mask.shape != tokens.shape[:2]:
        return None
    real = torch.ones_like(positions) if mask is None else mask.to(positions.device) != 0
    starts = (positions == 0) & (real != 0) & (real.cumsum(-1) > 1)
    return None if _can_read(starts) and not starts.any() else starts.to(tokens.device)


def _holes(mask: Tensor | None, spans: dict[str, int], fresh: bool) -> int:
    """Return the most padding after any row's first token, if a window could count it."""
    sizes = [span for span in spans.values() if span]
    if mask is None or not sizes or mask.shape[1] < min(sizes):
        return 0
    if not _can_read(mask):
        return int(fresh)
    return int(((mask == 0) & (mask.cumsum(-1) > 0)).sum(-1).max())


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


def _tell_of_the_rest(
    able: bool, mask: Any, starts: Any, holes: int, mixes: str | None, cache: Any, given: Any
) -> None:
    """Warn of packed rows, and of padding within a window, that no mask of ours puts right."""
    if starts is not None and mixes:
        why = f"the model lets one sequence reach the next, at {mixes}"
        findings.report("packed rows", f"{why}; pad them instead")
    elif starts is not None and not able:
        if mask is not None or cache is not None or given.get("use_cache") is not False:
            findings.report("packed rows", "pass use_cache=False and no attention_mask with them")
    if holes and not able and ((mask != 0) & (mask.cumsum(-1) > 1) & (mask.roll(1, -1) == 0)).any():
        why = "it counts the padding between two turns; pad on the left alone"
        findings.report("its sliding window", why)


torch_private.inline_only(
    Positions.completed, Positions._masked, spans_of, _can_read, _is_dynamic, _counted, _starts,
    _holes, _visible,
)  # fmt: skip

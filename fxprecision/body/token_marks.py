"""Which tokens a recurrent layer skips, and where it begins anew. Dynamo traces all of this.

Marks are an int8 [rows, tokens] of `PADDING`, `TOKEN` and `START`. They travel to each layer as
its attention mask, so a checkpoint keeps them as it keeps any argument.
"""

import torch
from torch import Tensor

from fxprecision._torch import dispatcher, dynamo_hints
from fxprecision.aliases import Kwargs
from fxprecision.body.findings import can_read
from fxprecision.kernels.body.recurrence import PADDING, START
from fxprecision.kernels.body.reference import MASKED


class Marked:
    """What a function mode holds as its `body`, for as long as recurrent layers are ours.

    Attributes:
        kernel: "auto", "torch" for the float64 reference, or None in a module that has no rule.
        marks: Those of the tokens that the running layer has still to scan.
    """

    def __init__(self, kernel: str | None) -> None:
        self.kernel = kernel
        self.marks: Tensor | None = None

    def set_marks(self, marks: Tensor | None) -> None:
        self.marks = marks


def active() -> Marked | None:
    for mode in dispatcher.function_modes():
        if isinstance(body := getattr(mode, "body", None), Marked):
            return None if body.kernel is None else body
    return None


def of(real: Tensor, starts: Tensor | None) -> Tensor:
    """Both are bools [rows, tokens]."""
    marks = real.to(torch.int8)
    return marks if starts is None else torch.where(real & starts, START, marks)


def from_mask(mask: object, new: int, past: int | Tensor) -> Tensor | None:
    """Return the marks of the last `new` tokens, from a decoder's 2-D or 4-D mask."""
    if not isinstance(mask, Tensor) or mask.dim() not in (2, 4):
        return None
    if mask.dim() == 2:
        real = mask[:, -new:] != 0
        return None if can_read(real) and real.all() else of(real, None)
    seen = mask[:, 0] > MASKED if mask.is_floating_point() else mask[:, 0] != 0
    keys = torch.arange(seen.shape[2], device=mask.device)
    own = (torch.arange(new, device=mask.device) + past).clamp(max=len(keys) - 1)[:, None]
    return of((seen & (keys == own)).any(-1), ~(seen & (keys < own)).any(-1))


def starts_at(ends: Tensor | None, tokens: Tensor) -> Tensor | None:
    """Return where sequences start in `tokens` [rows, T, ...], by their cumulative lengths."""
    if ends is None or len(ends) <= len(tokens) + 1:
        return None
    places = torch.arange(tokens.shape[0] * tokens.shape[1], device=tokens.device)
    return (places[:, None] == ends[1:].to(tokens.device)).any(1).view(tokens.shape[:2])


def for_call(body: Marked, tokens: Tensor, options: Kwargs) -> Tensor | None:
    """Return the marks of `tokens` [rows, T, ...]. A kernel's own `options` may pack them too."""
    count, marks = tokens.shape[1], body.marks
    marks = None if marks is None or marks.shape[1] < count else marks[:, :count]
    starts = starts_at(options.get("cu_seqlens", options.get("cu_seq_lens_q")), tokens)
    if (index := options.get("seq_idx")) is not None and index.shape[1] == count:
        starts = torch.cat([index[:, :1], index[:, :-1]], 1) != index
    if starts is None:
        return None if marks is None else marks.expand(len(tokens), -1)
    if marks is None:
        return of(torch.ones_like(starts), starts)
    return of(marks != PADDING, starts | (marks == START))


dynamo_hints.inline_only(Marked.__init__, Marked.set_marks, active)

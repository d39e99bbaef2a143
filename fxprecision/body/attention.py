"""`scaled_dot_product_attention` in the body, with a backward pass that reads our own statistics.

It is taken whole, since torch picks among its kernels by the mask and by the gradients.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxprecision._torch import autograd, dispatcher
from fxprecision.aliases import Args, Kwargs
from fxprecision.body.matmuls import as_heads
from fxprecision.body.override import Override
from fxprecision.kernels.body import choice
from fxprecision.kernels.body.reference import are_spans, spans_as_mask
from fxprecision.ops.library import ATTENTION_GRAD
from fxprecision.report.sites import RANDOM
from fxprecision.semantics import calls

_OP = torch.ops.aten.scaled_dot_product_attention.default


class FxPrecisionAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, override: Override, causal: bool, options: Kwargs, *tensors: Any) -> Any:
        given = (*(t if t is None else t.detach() for t in tensors), 0.0, causal)
        out, stats = override.run(_OP, given, {**options, "with_stats": True})
        scale = options["scale"]
        ctx.rest = causal, tensors[0].shape[-1] ** -0.5 if scale is None else scale, override.kernel
        ctx.save_for_backward(*tensors, out, stats)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Args:
        return None, None, None, *ATTENTION_GRAD(grad, *ctx.saved_tensors, *ctx.rest), None


def gradients(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    stats: Tensor,
    causal: bool,
    scale: float,
    kernel: str,
) -> Args:
    """The op `fxprecision::attention_grad`."""
    into = empty_gradients(grad, q, k, v)
    seen: Tensor | bool = causal
    if mask is not None:
        seen = as_heads(mask, (*q.shape[:3], 2 if are_spans(mask) else k.shape[2]))
    grad, q, k, v, out = (as_heads(t, t.shape) for t in (grad, q, k, v, out))
    kernels = choice.kernels_for(kernel, q.device)
    return kernels.attention_grad(q, k, v, seen, scale, out, stats.contiguous(), grad, into)


def empty_gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object) -> Args:
    """Each is [batch, heads, tokens, width], and lies token by token, as a projection's result."""
    shapes = [t.transpose(1, 2).shape for t in (q, k, v)]
    return tuple(q.new_empty(shape).transpose(1, 2) for shape in shapes)


class _WithValues(torch.autograd.Function):
    """Our result, with the gradient of torch's."""

    @staticmethod
    def forward(ctx: object, theirs: Tensor, ours: Callable[[], Tensor]) -> Tensor:
        return ours()

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _has_our_gradient(causal: bool, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Otherwise torch's forward pass runs too: for a bias that learns, or operands that broadcast.

    It also does where the user has asked for torch's math kernel, which has second derivatives.
    """
    if not q.dim() == k.dim() == v.dim() == 4 or not torch.backends.cuda.flash_sdp_enabled():
        return False
    if mask is not None and (causal or mask.requires_grad):
        return False
    alike = len(q) == len(k) == len(v) and q.shape[1] >= k.shape[1] == v.shape[1]
    return bool(alike and q.numel() and v.numel()) and not q.is_meta and q.dtype != torch.float64


def attend(
    override: Override, tensors: Args, dropout: float, causal: bool, options: Kwargs
) -> Tensor:
    """`tensors` are the queries, the keys, the values and the mask, which may be spans or None."""
    given = [tensor for tensor in tensors if tensor is not None]

    def theirs() -> Tensor:
        *operands, mask = tensors
        if are_spans(mask):
            mask = spans_as_mask(mask, 0, operands[1].shape[-2])
        return _OP(*operands, mask, dropout, causal, **options)

    def ours() -> Tensor:
        plain = [t.detach() if t is not None and t.requires_grad else t for t in tensors]
        return override.run(_OP, (*plain, dropout, causal), options)

    if dropout or autograd.transforms_active() or not all(map(dispatcher.is_plain, given)):
        why = RANDOM if dropout else "its operands are no plain tensors"
        override.refuse("aten::scaled_dot_product_attention", why)
        return theirs()
    if dtype := calls.autocast_dtype(tensors[0]):
        tensors = tuple(
            t.to(dtype) if t is not None and t.is_floating_point() else t for t in tensors
        )
    if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in given):
        return ours()
    if _has_our_gradient(causal, *tensors):
        return FxPrecisionAttention.apply(override, causal, options, *tensors)
    return _WithValues.apply(theirs(), ours)

"""Telling the detector what a GEMM is."""

import contextlib

import torch.fx.traceback

KEY = "fxprecision"
NEVER = "never"
COPIED = "copied"  # a pass has made a copy of this GEMM, which is judged in its place


def annotate(role: str | None) -> contextlib.AbstractContextManager[object]:
    """Tell fxprecision what the matmul in a `with` block is, where it cannot see that itself.

    Args:
        role: "router" or "lm_head", or None for a matmul that is neither.

    Raises:
        ValueError: For any other role.

    Example:
        >>> x, weight = torch.randn(4, 64), torch.randn(8, 64)
        >>> with fxprecision.annotate("router"):  # in the model's forward
        ...     logits = x @ weight.T
    """
    if role not in ("router", "lm_head", None):
        raise ValueError(f"annotate takes 'router', 'lm_head' or None, not {role!r}")
    return torch.fx.traceback.annotate({KEY: role or NEVER})

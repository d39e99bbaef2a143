"""Telling the detector what a GEMM is."""

import contextlib
from typing import Any

import torch.fx.traceback

KEY = "fxprecision"
NEVER = "never"
COPIED = "copied"  # a pass has made a copy of this GEMM, which is judged in its place


def annotate(role: str | None) -> contextlib.AbstractContextManager[Any]:
    """Mark the GEMM in a `with` block as a "router" or an "lm_head", or with None as no site."""
    if role not in ("router", "lm_head", None):
        raise ValueError(f"annotate takes 'router', 'lm_head' or None, not {role!r}")
    return torch.fx.traceback.annotate({KEY: role or NEVER})

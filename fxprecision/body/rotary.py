"""Rotary embeddings whose frequencies follow the longest sequence of the batch."""

from typing import Any

import torch
from torch import Tensor

from fxprecision.body import findings

RESCALES = "it rescales by the longest sequence of the batch"


def rescales_beyond(module: Any) -> int | None:
    """Return the length at which a `dynamic` or `longrope` embedding begins to rescale."""
    kinds, limits = vars(module).get("rope_type"), []
    for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
        if isinstance(kind, str) and "dynamic" in kind and hasattr(module, "original_max_seq_len"):
            limits.append(module.original_max_seq_len)
        elif kind == "longrope" and hasattr(module, "config"):
            own = module.config.rope_parameters
            limits.append(
                (own[layer_type] if layer_type else own)["original_max_position_embeddings"]
            )
    return min(limits, default=None)


def check_call(longest: int, args: Any, kwargs: Any) -> None:
    """Warn if a call of such an embedding has a position beyond `longest`."""
    positions = args[1] if len(args) > 1 else kwargs.get("position_ids")
    if not isinstance(positions, Tensor) or not positions.numel() or positions.is_meta:
        return
    readable = not (positions.is_cuda and torch.cuda.is_current_stream_capturing())
    if readable and int(positions.max()) >= longest:
        findings.tell("its frequencies", f"beyond {longest} tokens {RESCALES}")

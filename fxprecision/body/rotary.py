"""Rotary embeddings: their frequencies, and when those follow the batch's longest sequence."""

import contextlib

import torch
from torch import Tensor, nn

from fxprecision.aliases import Args, Kwargs
from fxprecision.body import findings

RESCALES = "it rescales by the longest sequence of the batch"


def frequencies(module: nn.Module) -> dict[str, Tensor]:
    """Return a rotary embedding's own buffers of frequencies; none for another module."""
    return {name: b for name, b in module.named_buffers(recurse=False) if "inv_freq" in name}


def from_config(module: nn.Module) -> dict[str, Tensor]:
    """Return the `frequencies` that `from_pretrained` gives such a module, if it has a config."""
    with contextlib.suppress(AttributeError, TypeError), torch.device("cpu"):
        return frequencies(type(module)(module.config))
    return {}


def rescales_beyond(module: object) -> int | None:
    """Return the length at which a `dynamic` or `longrope` embedding begins to rescale."""
    kinds, limits = vars(module).get("rope_type"), []
    for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
        if isinstance(kind, str) and "dynamic" in kind and hasattr(module, "original_max_seq_len"):
            limits.append(module.original_max_seq_len)
        elif kind == "longrope" and hasattr(module, "config"):
            own = module.config.rope_parameters
            own = own[layer_type] if layer_type else own
            scales = [own.get(f"{size}_mscale") for size in ("short", "long")]
            if own["short_factor"] != own["long_factor"] or scales[0] != scales[1]:
                limits.append(own["original_max_position_embeddings"])
    return min(limits, default=None)


def limit(path: str, longest: int) -> str:
    """Say how far such an embedding keeps the promise, since compiled code cannot."""
    return (
        f"{path} keeps a token's bits only in sequences of up to {longest} tokens; beyond that "
        f"{RESCALES}. For longer ones, fix the scale in the config's rope_parameters: set "
        "short_factor to long_factor for longrope, or use rope_type 'yarn' for 'dynamic'"
    )


def check_call(longest: int, args: Args, kwargs: Kwargs) -> None:
    """Warn if a call of such an embedding has a position beyond `longest`."""
    positions = args[1] if len(args) > 1 else kwargs.get("position_ids", ())
    readable = isinstance(positions, Tensor) and positions.numel() and findings.can_read(positions)
    if readable and int(positions.max()) >= longest:
        findings.report("its frequencies", f"beyond {longest} tokens {RESCALES}")
